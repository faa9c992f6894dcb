"""Three ranks make each call of torch.distributed, and then train with DDP and FSDP."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.profiler import record_function

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()


def blocks(count, dtype=torch.float32):
    return [torch.ones(count, dtype=dtype) for _ in range(size)]


with record_function("by hand"):
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.uint8):
        with record_function("a name that is too long for a string's own buffer"):
            dist.all_reduce(torch.ones(10, 10, dtype=dtype))
    dist.broadcast(torch.ones(7, dtype=torch.int64), 0)
    dist.reduce(torch.ones(11), 0)
    dist.all_gather(blocks(13), torch.ones(13))
    dist.all_gather_into_tensor(torch.ones(17 * size), torch.ones(17))
    dist.gather(torch.ones(19), blocks(19) if rank == 0 else None, 0)
    dist.scatter(torch.ones(23), blocks(23) if rank == 0 else None, 0)
    dist.reduce_scatter_tensor(torch.ones(29), torch.ones(29 * size))
    dist.reduce_scatter(torch.ones(41), blocks(41))
    dist.all_to_all_single(torch.ones(31 * size), torch.ones(31 * size))
    dist.all_reduce_coalesced([torch.ones(2), torch.ones(3)])
    sending = dist.isend(torch.ones(37), (rank + 1) % size, tag=5)
    dist.recv(torch.ones(37), None if rank else size - 1, tag=5)
    sending.wait()
    dist.barrier()
    dist.monitored_barrier()

pair = dist.new_group([0, 2], group_desc="ends")
with record_function("in a pair"):
    for _ in range(5 * (rank != 1)):
        dist.barrier(pair)

first, second = record_function("first"), record_function("second")
first.__enter__(), second.__enter__(), first.__exit__(None, None, None), second.__exit__(None, None, None)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(99, 1))
for x in torch.utils.data.DataLoader(torch.ones(6, 99), num_workers=1):
    with record_function("ddp"):
        model(x).sum().backward()

model = fully_shard(torch.nn.Linear(8, 6, bias=False), mesh=init_device_mesh("cpu", (size,)))
for _ in range(4):
    with record_function("fsdp"):
        model(torch.ones(8)).sum().backward()
dist.destroy_process_group()

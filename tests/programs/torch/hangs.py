"""A DistributedDataParallel job that goes through three stages. Files in the folder that is given end the first two.

Rank 1's loader is slow until `hang` exists, and then hangs until `skip` exists. Then rank 1 skips a barrier.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

hang, skip = (os.path.join(sys.argv[1], name) for name in ("hang", "skip"))
dist.init_process_group("gloo")
rank = dist.get_rank()


def say(word):
    os.write(1, f"{word}\n".encode())


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if rank == 1 and index == 2:
            say("slow")
            for _ in iter(lambda: os.path.exists(hang), True):
                time.sleep(1)
            say("hung")
            while not os.path.exists(skip):
                time.sleep(0.1)  # @worker
        return torch.randn(8)


model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), num_workers=1)):  # @loader
    if step == 5:
        say("skipped")
    if step == 5 and rank != 1:
        dist.barrier()  # @barrier
    model(batch).sum().backward()  # @backward

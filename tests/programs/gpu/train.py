"""train.py cpu|cuda: one rank of a DistributedDataParallel job, with gloo or NCCL.

After a few steps it says "ready". A number on its input then makes it take that many steps, and say "done". "extra"
makes it issue one more all-reduce, and wait for that.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

on_gpu = sys.argv[1] == "cuda"
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.001)


def train(steps):
    for _ in range(steps):
        time.sleep(0.05)
        optimizer.zero_grad()
        loss = model(torch.randn(64, 256, device=device)).relu().mean()
        loss.backward()
        optimizer.step()
        loss.item()


train(5)
print("ready", flush=True)
for line in sys.stdin:
    if line == "extra\n":
        dist.all_reduce(total := torch.ones(1, device=device))
        total.item()
    else:
        train(int(line))
    print("done", flush=True)

"""A DDP job that trains for as many steps as rank 0 is asked to, and then says how long each took."""

import os
import sys
import time
from statistics import median

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [torch.nn.Linear(256, 256) if index % 2 else torch.nn.ReLU() for index in range(1, 8)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), 0.001)
samples = torch.randn(1024, 256)


def step() -> float:
    began = time.perf_counter()
    optimizer.zero_grad()
    model(samples).square().mean().backward()
    optimizer.step()
    return time.perf_counter() - began


for _ in range(20):
    step()
leads = dist.get_rank() == 0
if leads:
    print("ready", flush=True)
while True:
    steps = torch.tensor(int(sys.stdin.readline() or 0) if leads else 0)
    dist.broadcast(steps, 0)
    if not steps:
        os._exit(0)
    typical_s = median(step() for _ in range(int(steps)))
    if leads:
        print(typical_s, flush=True)

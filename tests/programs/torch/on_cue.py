"""Each rank prints "ready", and then obeys the lines of the file that its argument names, as they are added.

Without torchrun, it starts two ranks itself.
"""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


class Job:
    def __init__(self):
        self.rank = dist.get_rank()
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(99, 1))
        self.batches = iter(torch.utils.data.DataLoader(torch.ones(1000, 99), num_workers=1))
        self.hasty = dist.new_group(timeout=timedelta(seconds=1))
        self.both = dist.new_group()
        self.train(2)  # DDP rebuilds its buckets in the second step.

    def train(self, steps):
        for _ in range(int(steps)):
            self.model(next(self.batches)).sum().backward()

    def lag(self, steps):
        for _ in range(int(steps)):
            time.sleep(0.1 * self.rank)
            self.train(1)

    def differ(self):
        """Neither call ever returns."""
        say("done")
        if self.rank:
            self.train(1)
        else:
            dist.barrier(self.both)

    def time_out(self):
        if self.rank == 0:
            self.caught(lambda: dist.all_reduce(torch.ones(3), group=self.hasty))
            self.caught(lambda: dist.barrier(self.both, async_op=True).wait(timedelta(seconds=0.2)))

    def lose_peer(self):
        if self.rank:
            say("done")
            os._exit(0)
        self.caught(lambda: self.train(1))
        self.caught(lambda: dist.recv(torch.ones(1), 1))
        self.caught(dist.monitored_barrier)

    def caught(self, call):
        try:
            call()
        except RuntimeError:
            say("caught")


def say(word):
    os.write(1, f"{word}\n".encode())


def main(rank=None):
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", f"file://{sys.argv[1]}.store", rank=rank, world_size=2)
    job, done = Job(), 0
    say("ready")
    while True:
        for line in Path(sys.argv[1]).read_text().split("\n")[done:-1]:
            if line == "end":
                return
            command, *arguments = line.split()
            getattr(job, command)(*arguments)
            done += 1
            say("done")
        time.sleep(0.02)


if __name__ == "__main__":
    if "RANK" in os.environ:
        main()
    else:
        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")

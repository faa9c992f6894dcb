"""Every PyTorch job of the generator. It is plant.h in Python, and jobs.py says what the arguments mean."""

import itertools
import mmap
import os
import random
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from board import MAX_STEPS, Board, Step

TEXT = dict(argument.split("=", 1) for argument in sys.argv[1:])
JOB = {name: int(value) for name, value in TEXT.items() if value.isdigit()}
RANK = int(os.environ["RANK"])
PLANTED = [rank for rank in range(JOB["ranks"]) if JOB["late"] >> rank & 1]
IS_IN_LOADER = TEXT["calls"] == "slow-loader"


def relax(us: int) -> None:
    end = time.thread_time() + us / 1e6
    while time.thread_time() < end:
        sum(range(5000))


def build_lists(us: int) -> None:
    end = time.thread_time() + us / 1e6
    while time.thread_time() < end:
        sorted(range(5000))


def resize(us: int) -> None:
    end = time.thread_time() + us / 1e6
    while time.thread_time() < end:
        with mmap.mmap(-1, 1 << 21, mmap.MAP_PRIVATE) as grid:
            grid[::4096] = bytes(512)


def dump(us: int) -> None:
    end = time.monotonic() + us / 1e6
    file = os.open(f"dump.{RANK}", os.O_WRONLY | os.O_CREAT | os.O_DSYNC | os.O_DIRECT, 0o600)
    while time.monotonic() < end:
        os.pwrite(file, BLOCK, 0)
    os.close(file)


def next_batch(us: int) -> None:
    time.sleep(us / 1e6)


BLOCK = mmap.mmap(-1, 1 << 22)
CAUSES = {"compute": build_lists, "kernel": resize, "io": dump, "sleep": next_batch}


def is_late(step: int) -> bool:
    counted = max(step - board.origin, 0) if board.origin >= 0 else 0
    if RANK not in PLANTED or not JOB["every"] or counted < JOB["onset"] or step % JOB["every"]:
        return False
    return not JOB["stretch"] or counted // JOB["stretch"] % len(PLANTED) == PLANTED.index(RANK)


def has_step(step: int) -> bool:
    if RANK == 0 and board.cue and board.origin < 0:
        board.origin = step
    return bool(JOB["endless"]) or board.origin < 0 or step < board.origin + JOB["steps"]


def ordinary_work(step: int) -> None:
    """It stands for the wait for a GPU. The ranks compute one after another, so none waits for a CPU."""
    scatter = random.Random(f"{JOB['seed']} {RANK} {step}").uniform(-1, 1)
    sleep_us, before_us = (JOB["step_us"] - JOB["cpu_us"]) * (1 + JOB["noise"] * scatter / 100), RANK * JOB["cpu_us"]
    time.sleep(before_us / 1e6)
    relax(JOB["cpu_us"])
    time.sleep((sleep_us - before_us) / 1e6)


class Samples:
    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> "torch.Tensor":
        if IS_IN_LOADER and is_late(index):
            next_batch(JOB["step_us"] + JOB["extra_us"])  # The worker loads while the rank takes its step.
        return torch.ones(64)


def train() -> None:
    model = torch.nn.Linear(64, 4)
    if TEXT["pattern"] == "fsdp":
        dist.fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (JOB["ranks"],)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    batches = iter(torch.utils.data.DataLoader(Samples(), num_workers=int(TEXT["calls"] != "no-workers")))
    model(next(batches)).sum().backward()
    own.pid = os.getpid()
    for step in itertools.takewhile(has_step, itertools.count()):
        began = time.monotonic_ns()
        batch = next(batches)
        planted_ns = time.monotonic_ns() - began if IS_IN_LOADER and RANK in PLANTED else 0
        ordinary_work(step)
        if not IS_IN_LOADER and is_late(step) and TEXT["cause"] in CAUSES:
            planted_ns = -time.monotonic_ns()
            CAUSES[TEXT["cause"]](JOB["extra_us"])
            planted_ns += time.monotonic_ns()
        if step < MAX_STEPS:
            ended = time.monotonic_ns()
            own.step[step], own.steps = Step(ended - began, planted_ns, ended), step + 1
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()


def hang() -> None:
    dist.barrier()
    own.hung = 1
    if RANK not in PLANTED:
        dist.barrier()
    elif TEXT["fault"] == "asleep":
        signal.pause()
    elif TEXT["fault"] == "receives":
        dist.recv(torch.zeros(1), PLANTED[(PLANTED.index(RANK) + 1) % len(PLANTED)])
    else:
        dist.all_reduce(torch.zeros(1))
    own.hung = -1


with open(TEXT["board"], "r+b") as board_file:
    board = Board.from_buffer(mmap.mmap(board_file.fileno(), 0))
own = board.rank[RANK]
if JOB["pinned"] and len(cpus := sorted(os.sched_getaffinity(0))) > 1:
    os.sched_setaffinity(0, cpus[-1:] if RANK in PLANTED else cpus[:-1])

import torch  # noqa: E402  Only now, so that its threads have the rank's CPUs.
import torch._dynamo  # noqa: E402  The optimizer would import it, for a second of the run.
import torch.distributed as dist  # noqa: E402
import torch.distributed.fsdp  # noqa: E402

dist.init_process_group("gloo")
train()
if JOB["hangs"]:
    hang()
dist.destroy_process_group()
os._exit(0)  # Unloading PyTorch is no part of the run.

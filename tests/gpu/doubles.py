"""Jobs on the test doubles of libcuda and NCCL, in tests/programs/gpu/."""

from contextlib import ExitStack, contextmanager

from tests.harness import running


def linked_to(*libraries):
    return [word for library in libraries for word in (library, f"-Wl,-rpath,{library.parent}")]


def driver(build):
    return build("gpu/driver_double.c", "-shared", "-fPIC")


def training(build, nccl="shared", in_torch=False):
    """`nccl` is "shared", "old" for one with no hash and no counts, or "static" for a hidden copy in the program."""
    libcuda = driver(build)
    if nccl == "static":
        copy = build("gpu/nccl_double.cpp", "-c", "-fvisibility=hidden", "-fPIC")
        return build("gpu/training.c", copy, *linked_to(libcuda), "-lstdc++")
    library = build("gpu/nccl_double.cpp", "-shared", "-fPIC", *["-DOLD"] * (nccl == "old"))
    if in_torch:
        torch = build("gpu/torch_double.cpp", "-shared", "-fPIC")
        return build("gpu/training.c", "-DcuStreamSynchronize=wait_in_torch", *linked_to(torch, library, libcuda))
    return build("gpu/training.c", *linked_to(library, libcuda))


class Ranks:
    def __init__(self, processes):
        self.processes = processes
        self.options = [word for process in processes for word in ("-p", process.pid)]

    def go(self, line="", until=None):
        """Lets every rank go on, and waits for each to print `until`."""
        for process in self.processes:
            process.stdin.write(f"{line}\n")
        if until:
            self.await_line(until)

    def await_line(self, line):
        """Other lines are skipped, as libraries print some of their own."""
        assert all(f"{line}\n" in process.stdout for process in self.processes)


@contextmanager
def ranks(program, folder, steps, host_ms=(0, 0, 0), gpu_ms=(1, 1, 1), last=(0, 0, 0)):
    """Three ranks of training.c, as torchrun would start them. They have yet to make their communicators."""
    launch = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": folder.name}
    with ExitStack() as stack:
        job = Ranks(
            [
                stack.enter_context(
                    running(program, folder, steps, *own, env=launch | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
                )
                for rank, own in enumerate(zip(host_ms, gpu_ms, last, strict=True))
            ]
        )
        job.await_line("started")
        yield job

"""A machine with made-up GPUs: the double of NVML under the real pynvml, in a private mount namespace."""

import subprocess
from collections import Counter
from contextlib import contextmanager

from tests import harness
from tests.wheels import installed

SYSTEM = WHOLE = -1
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST = 3, 4, 9, 15
IDLE, POWER_CAP, HARDWARE, SOFTWARE_HEAT, HARDWARE_HEAT = 0x1, 0x4, 0x8, 0x20, 0x40


class Gpus:
    """What the double answers. `tell` takes a GPU's index and one of:

    use PERCENT, milliwatts N, limit N, mhz N, reasons BITS, mig BITS, context PID MIB [MIG], mps PID MIB,
    sample PID PERCENT, xid CODE MIG, fail FUNCTION ERROR, hang FUNCTION 0|1.
    """

    def __init__(self, build, folder, count, *flags):
        self.folder = folder / "driver"
        (self.folder / "nvidia").mkdir(parents=True)
        for name in ("version", "state", "calls"):
            (self.folder / "nvidia" / name).touch()
        include = next(installed("nvml").glob("**/nvml.h")).parent
        library = build("nvml_double.c", "-shared", "-fPIC", f"-I{include}", "-Wl,-soname,libnvidia-ml.so.1", *flags)
        (self.folder / "libnvidia-ml.so.1").write_bytes(library.read_bytes())
        # A started command's tracer has a clean environment, so the library is found as a real one is.
        subprocess.run(["/sbin/ldconfig", "-X", "-C", folder / "cache", self.folder], check=True, capture_output=True)
        self.mounts = f"mount --bind {self.folder} /proc/driver && mount --bind {folder}/cache /etc/ld.so.cache"
        self.prefix = ("unshare", "--mount", "sh", "-c", f'{self.mounts} && exec "$@"', "sh")
        self.tell(SYSTEM, "gpus", count)

    def tell(self, gpu, *words):
        with open(self.folder / "nvidia/state", "a") as state:
            state.write(" ".join(map(str, (gpu, *words))) + "\n")

    def run(self, gpu, pid, use=100, mib=4096, **figures):
        """Gives a process a context, and all of the GPU's use."""
        for key, value in {"use": use, **figures}.items():
            self.tell(gpu, key, value)
        self.tell(gpu, "sample", pid, use)
        self.tell(gpu, "context", pid, mib)

    def calls(self):
        """Each as the GPU, the function and the caller's PID."""
        lines = (line.split() for line in (self.folder / "nvidia/calls").read_text().splitlines())
        return [(int(words[0]), words[1], int(words[2])) for words in lines if len(words) == 3]

    def await_readings(self, number, *gpus):
        """Until the tracer has so many more of each GPU. They come twice a second."""

        def counts():
            return Counter(gpu for gpu, function, _ in self.calls() if function == "nvmlDeviceGetMaxClockInfo")

        before = counts()
        harness.until(lambda: all((counts() - before)[gpu] > number for gpu in gpus))


def single_program(build):
    """The program of `stepping` for one process, and the double of the driver that it needs."""
    driver = build("cuda_faults.c", "-DDOUBLE", "-shared", "-fPIC")
    return build("gpu_steps.c", driver), driver


@contextmanager
def stepping(build, how, host_us, *kernels_us, prefix=(), env=None):
    """Yields each rank's PID, as the rank knows it. Several kernel times make an MPI job."""
    program, driver = single_program(build)
    command = [program, how, host_us, *kernels_us]
    if len(kernels_us) > 1:
        nccl = build("gpu_steps.c", "-DNCCL", "-shared", "-fPIC")
        program = build("gpu_steps.c", "-DMPI", driver, nccl, compiler="mpicc.openmpi")
        command = harness.mpirun("openmpi", program, how, host_us, *kernels_us, ranks=len(kernels_us))
    with harness.running(*prefix, *command, env=env) as job:
        pids = dict(map(int, job.stdout.readline().split()) for _ in kernels_us)
        yield [pids[rank] for rank in sorted(pids)]
        if not prefix:
            job.terminate()  # mpirun then ends its ranks, and removes their shared memory.
            job.wait(harness.PATIENCE_S)


def watching(gpus, pids, *options):
    return harness.attached(*(word for pid in pids for word in ("-p", pid)), *options, prefix=gpus.prefix)

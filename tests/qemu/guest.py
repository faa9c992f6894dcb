"""A virtual machine in software emulation, which runs one shell script on the host's files under another kernel."""

import lzma
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.qemu import host_bcc
from tests.qemu.packages import TOOLS, Archive, Unavailable

CHECKOUT = Path(__file__).resolve().parents[2]
# In the order of their dependencies. A kernel may have some built in, or not have them.
MODULES = (
    *("virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p", "overlay"),
)
_KERNEL_FAULT = re.compile(r"\bBUG:|\bOops\b|Kernel panic|WARNING: CPU")


@dataclass(frozen=True)
class Machine:
    qemu: str
    options: tuple[str, ...]
    console: str
    output: str
    """The second serial port, which takes the script's output."""


MACHINES = {
    # With SSE 4.2, which libraries assume, but without AVX, which is slow to emulate.
    "amd64": Machine("qemu-system-x86_64", ("-cpu", "Nehalem", "-device", "isa-serial,chardev=out"), "ttyS0", "ttyS1"),
    # With pointer authentication and BTI, as Grace has. The standard's cipher and SVE are slow to emulate.
    "arm64": Machine(
        "qemu-system-aarch64",
        ("-machine", "virt", "-cpu", "max,pauth-impdef=on,sve=off,sme=off", "-device", "pci-serial,chardev=out"),
        "ttyAMA0",
        "ttyS0",
    ),
}


class GuestFailed(Exception):
    pass


@dataclass(frozen=True)
class Root:
    """The files that a guest runs on: by default, this machine's. The other paths are as the guest sees them."""

    folder: Path = Path("/")
    checkout: Path = CHECKOUT
    python: str = sys.executable


@dataclass(frozen=True)
class Guest:
    archive: Archive
    package: str
    """The kernel's package, or a .deb file."""
    best_link: str
    """The kind of link that ebpf-trace must choose there."""
    tests: tuple[str, ...]
    """The arguments of pytest."""
    root: Callable[[], Root] = Root

    def run(self, root, script, limit_s):
        """The script's status. Its output goes to ours."""
        architecture = self.archive.architecture
        machine = MACHINES[architecture]
        if not shutil.which(machine.qemu):
            raise Unavailable(f"{machine.qemu} is not installed: run `make test-kernels`")
        kernel = self.archive.unpack(self.package, "./boot/vmlinuz-*", "*/virtio/*", "*/9p/*", "*/fs/*fs*/*")
        busybox = next(self.archive.unpack("busybox-static", "*bin/busybox").rglob("busybox"))
        with tempfile.TemporaryDirectory() as name:
            exchange = Path(name)
            (exchange / "job").write_text(script)
            settings = {"root": root.folder, "checkout": CHECKOUT, "output": f"/dev/{machine.output}"}
            _write_initramfs(kernel, busybox, settings, exchange / "initramfs")
            command = _command(machine, kernel, exchange, TOOLS / "guest-caches" / kernel.name)
            _emulate(command, limit_s, partial(host_bcc.answer, exchange, CHECKOUT, root.checkout, architecture))
            console = (exchange / "console").read_text(errors="replace")
            if _KERNEL_FAULT.search(console) or not (exchange / "status").exists():
                raise GuestFailed(f"the guest's kernel reported a fault, or it never ran the tests:\n{console}")
            return int((exchange / "status").read_text())


def _emulate(command, limit_s, serve):
    """Runs QEMU to its end, and calls `serve` again and again meanwhile."""
    end_s = time.monotonic() + limit_s
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as qemu:
        try:
            while qemu.poll() is None:
                if time.monotonic() > end_s:
                    raise GuestFailed(f"the guest was still running after {limit_s} s")
                serve()
                time.sleep(0.1)
        finally:
            qemu.kill()
    if qemu.returncode:
        raise GuestFailed(f"QEMU ended with status {qemu.returncode}")


def _write_initramfs(kernel, busybox, settings, path):
    tree = path.with_name("tree")
    (tree / "modules").mkdir(parents=True)
    shutil.copy(busybox, tree)
    shutil.copy(Path(__file__).with_name("init.sh"), tree / "init")
    (tree / "init").chmod(0o755)
    (tree / "settings").write_text("".join(f"{name}={shlex.quote(str(value))}\n" for name, value in settings.items()))
    for place, name in enumerate(MODULES):
        for module in kernel.rglob(f"{name}.ko*"):
            content = lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()
            (tree / f"modules/{place:02}-{name}.ko").write_bytes(content)
    names = "".join(f"{each.relative_to(tree)}\n" for each in sorted(tree.rglob("*"))).encode()
    archive = subprocess.run(["cpio", "-oH", "newc"], input=names, cwd=tree, capture_output=True, check=True)
    path.write_bytes(archive.stdout)


def _command(machine, kernel, exchange, cache):
    """`cache` holds ebpf-trace's own from one boot to the next, which saves reading BTF and libraries again."""
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    # On a busy host a virtual CPU can stand still for long enough to fail the kernel's checks of its timers.
    patient = "no_timer_check tsc=reliable nowatchdog"
    options = [
        # With a thread for each CPU, QEMU 7.2 crashes programs whose threads single-step different uprobes at once.
        ("-accel", "tcg,thread=single"),
        ("-smp", "2"),
        ("-m", "2G"),
        ("-display", "none"),
        ("-kernel", next(kernel.glob("boot/vmlinuz-*"))),
        ("-initrd", exchange / "initramfs"),
        ("-append", f"console={machine.console} loglevel=5 panic=-1 mitigations=off {patient}"),
        ("-serial", f"file:{exchange}/console"),
        ("-chardev", "stdio,id=out"),
        ("-virtfs", "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"),
        ("-virtfs", f"local,path={exchange},mount_tag=exchange,security_model=none"),
        ("-virtfs", f"local,path={cache},mount_tag=cache,security_model=none"),
        machine.options,
    ]
    return [machine.qemu, "-nodefaults", "-no-reboot", *(word for option in options for word in option)]

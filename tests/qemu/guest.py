"""A virtual machine in software emulation, which runs one shell script on the host's files under another kernel."""

import lzma
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.qemu.packages import Unavailable, unpack

QEMU = "qemu-system-x86_64"
# In the order of their dependencies. A kernel may have some built in, or not have them.
MODULES = (
    *("virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p", "overlay"),
)
_KERNEL_FAULT = re.compile(r"\bBUG:|\bOops\b|Kernel panic|WARNING: CPU")


class GuestFailed(Exception):
    pass


def run(package, script, limit_s):
    """The script's status. Its output goes to ours."""
    if not shutil.which(QEMU):
        raise Unavailable(f"{QEMU} is not installed: run `make test-kernels`")
    kernel = unpack(package, "./boot/vmlinuz-*", "*/virtio/*", "*/9p/*", "*/fs/*fs*/*")
    with tempfile.TemporaryDirectory() as name:
        exchange = Path(name)
        (exchange / "job").write_text(script)
        _write_initramfs(kernel, exchange / "initramfs")
        try:
            subprocess.run(_command(kernel, exchange), stdin=subprocess.DEVNULL, timeout=limit_s, check=True)
        except subprocess.TimeoutExpired:
            raise GuestFailed(f"the guest was still running after {limit_s} s") from None
        except subprocess.CalledProcessError as error:
            raise GuestFailed(f"QEMU ended with status {error.returncode}") from None
        console = (exchange / "console").read_text(errors="replace")
        if _KERNEL_FAULT.search(console) or not (exchange / "status").exists():
            raise GuestFailed(f"the guest's kernel reported a fault, or it never ran the tests:\n{console}")
        return int((exchange / "status").read_text())


def _write_initramfs(kernel, path):
    busybox = next(unpack("busybox-static", "*bin/busybox").rglob("busybox"))
    tree = path.with_name("tree")
    (tree / "modules").mkdir(parents=True)
    shutil.copy(busybox, tree)
    shutil.copy(Path(__file__).with_name("init.sh"), tree / "init")
    (tree / "init").chmod(0o755)
    for place, name in enumerate(MODULES):
        for module in kernel.rglob(f"{name}.ko*"):
            content = lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()
            (tree / f"modules/{place:02}-{name}.ko").write_bytes(content)
    names = "".join(f"{each.relative_to(tree)}\n" for each in sorted(tree.rglob("*"))).encode()
    archive = subprocess.run([busybox, "cpio", "-oH", "newc"], input=names, cwd=tree, capture_output=True, check=True)
    path.write_bytes(archive.stdout)


def _command(kernel, exchange):
    options = [
        # With a thread for each CPU, QEMU 7.2 crashes programs whose threads single-step different uprobes at once.
        ("-accel", "tcg,thread=single"),
        # With SSE 4.2, which libraries assume, but without AVX, which is slow to emulate.
        ("-cpu", "Nehalem"),
        ("-smp", "2"),
        ("-m", "2G"),
        ("-display", "none"),
        ("-kernel", next(kernel.glob("boot/vmlinuz-*"))),
        ("-initrd", exchange / "initramfs"),
        # On a busy host a virtual CPU can stand still for long enough to fail the kernel's checks of its timers.
        ("-append", "console=ttyS0 loglevel=5 panic=-1 mitigations=off no_timer_check tsc=reliable nowatchdog"),
        ("-serial", f"file:{exchange}/console"),
        ("-serial", "stdio"),
        ("-virtfs", "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"),
        ("-virtfs", f"local,path={exchange},mount_tag=exchange,security_model=none"),
    ]
    return [QEMU, "-nodefaults", "-no-reboot", *(word for option in options for word in option)]

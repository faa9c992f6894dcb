"""Runs the README's `make demo`, and then the counting tests, in a root of Debian 13 on this machine's kernel.

The root starts with only apt, make and mount, so `make demo` installs what it would on a user's new machine.
Arguments go to pytest, in place of the demo and the usual tests.
"""

import shlex
import shutil
import subprocess
import sys

from tests.qemu.guest import CHECKOUT
from tests.qemu.packages import TOOLS, Unavailable, made_once, output_of, sources

RELEASE = "trixie"
ROOT = TOOLS / "roots" / RELEASE
TESTS = (
    *("tests/qemu/test_verifier.py", "tests/qemu/test_sampler.py", "tests/tracing/test_counting.py"),
    *("tests/catalog/test_omp.py", "tests/catalog/test_mpi.py", "tests/answers/test_stuck_command.py"),
    *("-k", "not libomp and not eztrace"),
)
_NAMESPACES = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
# pip trusts what this machine trusts, in case that is a proxy.
_ENTER = r"""
    mount --bind "$0" "$0"
    cd "$0"
    mount -t proc proc proc
    mount --rbind /sys sys
    mount --rbind /dev dev
    for each in dev/shm run tmp; do mount -t tmpfs none $each; done
    chmod 755 run
    cp /etc/ssl/certs/ca-certificates.crt run/trusted.crt
    cp /etc/resolv.conf /etc/hosts etc
    pivot_root . mnt
    umount --lazy /mnt
    cd /checkout
    exec env -i PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8 CI=true PIP_CERT=/run/trusted.crt \
        bash -eo pipefail -c "$1"
"""
_DEMO = """
    make demo </dev/null | tee /tmp/demo.txt
    tail -n 1 /tmp/demo.txt | grep -q '^Rank 2 arrives last' || { echo "The demo did not name rank 2."; exit 1; }
"""
_FOR_TESTS = """
    make .venv/.run
    scripts/packages.sh scripts/packages/{run,demo,debian13}.txt
    .venv/bin/pip --quiet --disable-pip-version-check install pytest pytest-timeout
    dpkg-query --show python3 python3-bpfcc openmpi-bin mpich gcc
"""


def make_root():
    with made_once(ROOT) as scratch:
        if scratch:
            print("Making a root of Debian 13", file=sys.stderr)
            options = ("--variant=apt", "--include=make,mount", "--dpkgopt=force-unsafe-io")
            output_of(*_NAMESPACES, "mmdebstrap", *options, RELEASE, scratch, *sources(RELEASE))


def copy_checkout():
    """The root's own .venv/ stays from one run to the next."""
    copy = ROOT / "checkout"
    for old in copy.glob("[!.]*"):
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    ignore = shutil.ignore_patterns(".*", "__pycache__", "dist")
    shutil.copytree(CHECKOUT, copy, symlinks=True, ignore=ignore, dirs_exist_ok=True)


def main():
    try:
        make_root()
    except Unavailable as error:
        sys.exit(f"test-debian13: {error}")
    copy_checkout()
    tests = shlex.join([".venv/bin/pytest", "--durations=5", *(sys.argv[1:] or TESTS)])
    script = ("" if sys.argv[1:] else _DEMO) + _FOR_TESTS + tests
    sys.exit(subprocess.run([*_NAMESPACES, "sh", "-ec", _ENTER, ROOT, script]).returncode)


if __name__ == "__main__":
    main()

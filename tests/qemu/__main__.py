"""Boots Debian's kernels under QEMU and runs tests there. A skipped test is a failure."""

import argparse
import compileall
import dataclasses
import shlex
import sys

from tests.qemu.guest import CHECKOUT, GuestFailed
from tests.qemu.guests import GUESTS
from tests.qemu.host_bcc import GUESTS_OWN
from tests.qemu.packages import Unavailable

PATIENCE_S = 600
PYTEST = ["-m", "pytest", "-v", "--color=no", "--no-header", "--durations=5", f"--timeout={2 * PATIENCE_S}"]
PYTEST += ["-pno:cacheprovider", "-pno:hypothesispytest", "-ptests.qemu.early_failures"]
_PATIENT_CHILDREN = f"ask = lambda *given, ask=ask: ask(*given[:6], {PATIENCE_S})"
"""Under emulation, a child that unwinds stacks or reads lines can overrun its 5 s."""


def script(checkout, command, best_link):
    # Emulation makes compiling our own modules slow, so they get a writable layer in which Python keeps the result.
    return f"""
        set -e
        export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run/tmp TMPDIR=/run/tmp LANG=C.UTF-8
        export CI=true EBPF_TRACE_TEST_PATIENCE_S={PATIENCE_S}
        {f"export EBPF_TRACE_TEST_BEST_LINK={best_link}" if best_link else ""}
        cd {shlex.quote(str(checkout))}
        mkdir /run/upper /run/work
        mount -t overlay -o lowerdir=ebpf_trace,upperdir=/run/upper,workdir=/run/work overlay "$PWD/ebpf_trace"
        cp ebpf_trace/kernel/bcc_child.py {GUESTS_OWN}
        cp tests/qemu/host_bcc.py ebpf_trace/kernel/bcc_child.py
        echo {shlex.quote(_PATIENT_CHILDREN)} >>ebpf_trace/binaries/confined.py
        echo "Linux $(uname -r) on $(uname -m), in software emulation"
        {shlex.join(command)}
    """


def run(name, options, tests):
    guest = GUESTS[name]
    if options.kernel:
        guest = dataclasses.replace(guest, package=options.kernel, best_link="")
    root = guest.root()
    command = ["sh", "-c", options.shell] if options.shell else [root.python, *PYTEST, *(tests or guest.tests)]
    return guest.run(root, script(root.checkout, command, guest.best_link), options.limit)


def main():
    parser = argparse.ArgumentParser("python -m tests.qemu", description=__doc__, allow_abbrev=False)
    parser.epilog = "Other arguments go to pytest, in place of the usual tests."
    parser.add_argument("--guest", choices=GUESTS, action="append", help="boot this one (default: each in turn)")
    parser.add_argument("--kernel", help="a package or a .deb file, in place of the guest's own")
    parser.add_argument("--limit", type=int, default=1800, metavar="SECONDS", help="for each guest (%(default)s)")
    parser.add_argument("--shell", metavar="COMMAND", help="run this in the guest, and no tests")
    options, tests = parser.parse_known_args()
    if not sys.dont_write_bytecode:
        for folder in ("ebpf_trace", "tests"):
            compileall.compile_dir(CHECKOUT / folder, quiet=2)
    # Tests, commands and kernels of the user's own are for one guest.
    names = options.guest or list(GUESTS)[: 1 if tests or options.shell or options.kernel else None]
    try:
        failed = [name for name in names if run(name, options, tests)]
    except (Unavailable, GuestFailed) as error:
        sys.exit(f"test-kernels: {error}")
    sys.exit(f"test-kernels: failed in {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()

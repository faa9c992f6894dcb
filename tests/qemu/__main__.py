"""Boots a Debian kernel under QEMU and runs the counting tests there. A skipped test is a failure."""

import argparse
import shlex
import sys
from pathlib import Path

from tests.qemu import guest
from tests.qemu.packages import Unavailable

CHECKOUT = Path(__file__).resolve().parents[2]
TESTS = ["tests/qemu", "tests/tracing/test_counting.py"]
PATIENCE_S = 600


def script(command):
    # Emulation makes compiling our own modules slow, so they get a writable layer in which Python keeps the result.
    source = shlex.quote(str(CHECKOUT / "ebpf_trace"))
    return f"""
        set -e
        export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run/tmp TMPDIR=/run/tmp LANG=C.UTF-8
        export CI=true EBPF_TRACE_TEST_PATIENCE_S={PATIENCE_S}
        cd {shlex.quote(str(CHECKOUT))}
        mkdir /run/upper /run/work
        mount -t overlay -o lowerdir=ebpf_trace,upperdir=/run/upper,workdir=/run/work overlay {source}
        echo "Linux $(uname -r), in software emulation"
        exec {shlex.join(command)}
    """


def main():
    parser = argparse.ArgumentParser("python -m tests.qemu", description=__doc__, allow_abbrev=False)
    parser.epilog = "Other arguments go to pytest, in place of the usual tests."
    parser.add_argument("--kernel", default="linux-image-amd64", help="a package or a .deb file (%(default)s)")
    parser.add_argument("--limit", type=int, default=1800, metavar="SECONDS", help="for the whole run (%(default)s)")
    parser.add_argument("--shell", metavar="COMMAND", help="run this in the guest, and no tests")
    options, tests = parser.parse_known_args()
    pytest = [sys.executable, "-m", "pytest", "-v", "--color=no", "--durations=5", f"--timeout={2 * PATIENCE_S}"]
    pytest += ["-pno:cacheprovider", "-pno:hypothesispytest", *(tests or TESTS)]
    command = ["sh", "-c", options.shell] if options.shell else pytest
    try:
        sys.exit(guest.run(options.kernel, script(command), options.limit))
    except (Unavailable, guest.GuestFailed) as error:
        sys.exit(f"test-kernels: {error}")


if __name__ == "__main__":
    main()

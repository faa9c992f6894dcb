"""Compiles C with BCC, in a child process.

The distribution installs BCC only for the system's Python, which may not be ours, and BCC keeps 115 MB of LLVM in
memory. So this script imports nothing of ours, and runs on Python 3.9.

It reads {"source", "flags", "programs"} as JSON on stdin. It writes the path of BCC's module, and each program's
instructions as hex, as JSON on stdout.
"""

import json
import os
import sys

NO_BCC = 3
"""The exit status if this Python cannot import BCC."""


def main() -> None:
    # The import comes before the read, so that the parent can prepare the request meanwhile.
    try:
        from bcc import BPF
    except ImportError:
        sys.exit(NO_BCC)
    if os.uname().machine == "aarch64":
        # The probes choose their registers by __TARGET_ARCH_arm64, which BCC defines only if this is set.
        os.environ["ARCH"] = "arm64"
    request = json.load(sys.stdin)
    module = BPF(text=request["source"].encode(), cflags=request["flags"])
    programs = {name: module.dump_func(name).hex() for name in request["programs"]}
    json.dump({"bcc": sys.modules["bcc"].__file__, "programs": programs}, sys.stdout)
    sys.stdout.flush()
    os._exit(0)  # A normal exit would spend time tearing LLVM down.


if __name__ == "__main__":
    main()

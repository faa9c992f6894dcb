"""Has the host's BCC compile for a guest. Under emulation, each compilation would take a minute or more.

In the guest, this script takes the place of ebpf_trace/kernel/bcc_child.py, and passes its request through a shared
folder. On the host, `answer` gives the request to the real bcc_child.py. own_bcc.py checks that the code is the same.
"""

import json
import os
import sys
import time

NO_BCC = 3
GUESTS_OWN = "/run/bcc_child.py"
"""Where a guest keeps the script that this one has replaced."""


def answer(exchange, checkout, guests_checkout, architecture):
    """Answers the requests that are waiting."""
    import subprocess  # The guest can do without it.

    environment = {
        "BCC_KERNEL_SOURCE": f"{checkout}/probes/headers",
        "ARCH": {"amd64": "x86"}.get(architecture, "arm64"),
    }
    for request in exchange.glob("*.request"):
        done = subprocess.run(
            ["/usr/bin/python3", "-I", checkout / "ebpf_trace/kernel/bcc_child.py"],
            input=request.read_text().replace(f'"-I{guests_checkout}/', f'"-I{checkout}/'),
            env=environment,
            capture_output=True,
            text=True,
        )
        request.write_text(json.dumps([done.returncode, done.stdout, done.stderr]))
        request.rename(request.with_suffix(".answer"))


def ask():
    name = f"/run/exchange/{os.urandom(8).hex()}"
    with open(name, "w") as file:
        file.write(sys.stdin.read())
    os.rename(name, f"{name}.request")
    while not os.path.exists(f"{name}.answer"):
        time.sleep(0.2)
    with open(f"{name}.answer") as file:
        status, output, messages = json.load(file)
    sys.stdout.write(output)
    sys.stderr.write(messages)
    sys.exit(status)


if __name__ == "__main__":
    ask()

"""The program that sudo runs for a supervisor. It starts the tracer, and exits at once.

sudo does not run the tracer itself, because it closes descriptors and may take over the terminal for as long as it
runs. This program fetches the descriptors from the supervisor's socket, which its first argument names.
"""

import os
import sys
from collections.abc import Sequence

from ebpf_trace.launch.protocol.sockets import new_socket, peer_of
from ebpf_trace.launch.protocol.sudo_request import spawn_as_requested


def main(socket_name: str, tracer_arguments: Sequence[str]) -> int:
    with new_socket() as link:
        if link.connect_ex(f"\0{socket_name}") or str(peer_of(link).uid) != os.environ.get("SUDO_UID"):
            return 1
        spawn_as_requested(link, tracer_arguments)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))

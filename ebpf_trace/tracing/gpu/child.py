"""The tracer's end of the child that calls NVML. A hung child may be past killing, so nothing here waits for it."""

import os
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from ebpf_trace.tracing.gpu.messages import Message

CURE = "Its devices and its library must be within the tracer's reach: see docs/gpu.md."
_START = "import sys; sys.path.append(sys.argv[1]); from ebpf_trace.tracing.gpu.nvml import main; main()"
_DECODER = msgspec.json.Decoder(Message)


def has_driver() -> bool:
    """Whether NVIDIA's kernel module is loaded. This shows even where its devices are hidden."""
    return os.path.exists("/proc/driver/nvidia/version")


class NvmlChild:
    def __init__(self) -> None:
        # It shares no descriptor and no folder with us, so a hung one keeps no pipe open and no mount busy.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-B", "-c", _START, Path(__file__).parents[3]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._unread = b""
        self.pid = self._process.pid

    def receive(self, limit_s: float) -> list[Message]:
        """Waits until the child has said something. Raises EOFError if it has ended."""
        ready = select.poll()
        ready.register(self._output, select.POLLIN)
        if not ready.poll(limit_s * 1000):
            return []
        if not (data := os.read(self._output.fileno(), 1 << 20)):
            raise EOFError
        *lines, self._unread = (self._unread + data).split(b"\n")
        messages = []
        for line in lines:
            with suppress(msgspec.DecodeError):  # The library may print warnings of its own.
                messages.append(_DECODER.decode(line))
        return messages

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._input.close()
        self._output.close()

    def has_ended(self, limit_s: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(limit_s)
        return self._process.returncode is not None

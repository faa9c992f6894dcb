"""Single calls, and passes through regions, in Chrome's JSON trace format, which Perfetto opens.

It is the format's array form, whose closing bracket is optional: a file that was cut short still opens.
"""

import json
from collections.abc import Iterable
from typing import BinaryIO

from ebpf_trace.errors import TraceError
from ebpf_trace.profile.model import REGIONS_LIB, Call
from ebpf_trace.text import printable

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Timeline:
    """Writes each event at once, on a line of its own. The caller opens and closes the file.

    After a write has failed, later events are dropped and only `close` raises the error, so that tracing goes on.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._labels: dict[int, str] = {}
        self._recorded = self._passes = 0
        self._end_ns = 0
        self._separator = "\n"
        self._failure: TraceError | None = None
        self._write("[")

    def add(self, calls: Iterable[Call]) -> None:
        events = []
        for call in calls:
            events.append(_slice(call))
            self._passes += call.lib == REGIONS_LIB
            self._recorded += call.lib != REGIONS_LIB
            self._end_ns = max(self._end_ns, call.start_ns + call.duration_ns)
        self._append(events)

    def name_process(self, pid: int, label: str) -> None:
        """Labels a process. A later call replaces the label, for example once the rank is known."""
        if self._labels.get(pid) != label:
            self._labels[pid] = label
            self._append([_encode({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": printable(label)}})])

    def close(self, dropped: int) -> None:
        """Ends the file with the counts of recorded and dropped calls.

        They are an event, as viewers show nothing else.
        """
        passes = f" and {self._passes:,} passes through regions" if self._passes else ""
        name = f"ebpf-trace: {self._recorded:,} calls{passes} recorded, {dropped:,} dropped"
        counts = _encode({"recorded": self._recorded, "dropped": dropped, "regions": self._passes})
        self._append([f'{{"ph":"i","s":"g","name":"{name}","ts":{_microseconds(self._end_ns)},"args":{counts}}}'])
        self._write("\n]\n")
        if self._failure:
            raise self._failure

    def _append(self, events: list[str]) -> None:
        if events:
            self._write(self._separator + ",\n".join(events))
            self._separator = ",\n"

    def _write(self, text: str) -> None:
        rest = memoryview(text.encode("ascii"))
        try:
            while rest and not self._failure:  # An unbuffered file takes only a part when the disk is nearly full.
                rest = rest[self._file.write(rest) :]
            self._file.flush()
        except OSError as error:
            self._failure = self._failure or TraceError(f"cannot write the timeline: {error.strerror}")


def _slice(call: Call) -> str:
    arguments = {key: printable(value) if isinstance(value, str) else value for key, value in call.arguments.items()}
    if call.site:
        arguments["site"] = printable(str(call.site))
        if call.site.function:
            arguments["caller"] = printable(call.site.function)
    return (
        f'{{"ph":"X","cat":{_encode(printable(call.lib))},"name":{_encode(printable(call.name))},'
        f'"pid":{call.pid},"tid":{call.thread},"ts":{_microseconds(call.start_ns)},'
        f'"dur":{_microseconds(call.duration_ns)},"args":{_encode(arguments)}}}'
    )


def _microseconds(ns: int) -> str:
    """Formats the time without rounding, which could make a nested call overlap the end of its parent."""
    return f"{ns // 1000}.{ns % 1000:03}"

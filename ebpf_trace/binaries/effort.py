"""A limit on the time spent analysing one file's code, so that no file can keep the tracer busy."""

from ebpf_trace.binaries.elf.file import BadElf

STEPS_PER_FILE = 4_000_000
STEPS_PER_FUNCTION = 1_000


class Effort:
    """The steps that are left for one file. Each function that is analysed adds a few.

    A step is one byte decoded, or one jump or table entry examined. It takes about a microsecond.
    """

    def __init__(self) -> None:
        self._steps_left = STEPS_PER_FILE

    def begin_function(self) -> None:
        self._steps_left += STEPS_PER_FUNCTION

    def spend(self, steps: int) -> None:
        if steps > self._steps_left:
            raise BadElf("its code takes too long to analyse")
        self._steps_left -= steps

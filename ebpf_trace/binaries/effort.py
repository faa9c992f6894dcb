"""A bound on the work that one file's code can cause, whatever it holds."""

from ebpf_trace.binaries.elf.file import BadElf

STEPS_PER_FILE = 4_000_000
STEPS_PER_FUNCTION = 1_000


class Effort:
    """A step is a byte decoded, or a jump or table entry looked at: about a microsecond."""

    def __init__(self) -> None:
        self._steps_left = STEPS_PER_FILE

    def begin_function(self) -> None:
        self._steps_left += STEPS_PER_FUNCTION

    def spend(self, steps: int) -> None:
        if steps > self._steps_left:
            raise BadElf("its code takes too long to analyse")
        self._steps_left -= steps

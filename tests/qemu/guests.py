"""The machines that `make test-kernels` boots, and the tests that run in each.

A test that starts the tracer takes about half a minute under emulation, so each list is short.
"""

from tests.qemu import arm64_root
from tests.qemu.guest import Guest
from tests.qemu.packages import Archive

_DEBIAN_12 = Archive("bookworm", "amd64")
_VERIFIER, _SAMPLER = "tests/qemu/test_verifier.py", "tests/qemu/test_sampler.py"
_LINKS, _COUNTING = "tests/tracing/test_links.py", "tests/tracing/test_counting.py"

GUESTS = {
    "6.1": Guest(_DEBIAN_12, "linux-image-amd64", "perf", (_VERIFIER, _SAMPLER, _COUNTING)),
    "6.12": Guest(
        _DEBIAN_12,
        "linux-image-6.12-amd64",
        "multi",
        (
            *(f"{_VERIFIER}::test_every_program_loads[plain]", _LINKS, _SAMPLER),
            f"{_COUNTING}::test_threads_are_counted_exactly[multi-always]",
            f"{_COUNTING}::test_a_region_holds_the_barrier_inside_it[multi]",
        ),
    ),
    "arm64": Guest(
        arm64_root.ARCHIVE,
        "linux-image-arm64",
        "perf",
        (
            *(f"{_VERIFIER}::test_every_program_loads[plain]", "tests/qemu/own_bcc.py"),
            f"{_COUNTING}::test_a_process_that_is_not_selected_is_not_counted",
            f"{_COUNTING}::test_mpi_calls_carry_their_bytes_errors_and_peers",
            "tests/qemu/arm64.py",
        ),
        arm64_root.root,
    ),
}

"""The tracer's maps and programs. A started command's tracer makes them before it imports the rest of itself."""

import errno
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ebpf_trace.catalog.model import MARKER_READERS
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.compiler import compile_probes
from ebpf_trace.kernel.features import LinkKind, link_kinds, require_kernel, require_privileges
from ebpf_trace.kernel.links import out_of_descriptors, raise_descriptor_limit
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.programs import Programs
from ebpf_trace.tracing.settings import Settings


class KernelSide:
    """Creating it checks the kernel, and starts the compiler."""

    def __init__(self, settings: Settings, timeline: bool) -> None:
        self._settings = settings
        self._timeline = timeline
        self._loaded: tuple[Maps, Programs] | None = None
        raise_descriptor_limit()
        require_privileges()
        require_kernel()
        with explained():
            self.link_kind = _link_kind(settings.links)
        # Few programs have markers, so only the node exporter, which must not stall later, compiles those now.
        readers = settings.readers.difference(() if settings.shared_node else MARKER_READERS)
        compiler = ThreadPoolExecutor(1)
        self._code = compiler.submit(compile_probes, readers, timeline=timeline)
        compiler.shutdown(wait=False)

    def load(self, target: str, expected_processes: int) -> tuple[Maps, Programs]:
        """The first call makes them. The verifier goes on with what the last run on such a target needed."""
        if not self._loaded:
            with explained():
                maps = Maps(self._settings.limits, self._timeline, expected_processes)
                programs = Programs(self._code.result(), maps)
                if not self._settings.shared_node:
                    programs.foresee(target.partition(" ")[0])
            self._loaded = maps, programs
        return self._loaded


def _link_kind(wanted: LinkKind | None) -> LinkKind:
    kinds = link_kinds()
    if wanted and wanted not in kinds:
        raise TraceError(f"this kernel has no {wanted} links", f"Give --links {' or '.join(kinds)}, or leave it out.")
    return wanted or kinds[0]


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise out_of_descriptors(0) from error
        raise TraceError(f"the kernel refused a request: {error.strerror}", "Run `ebpf-trace doctor`.") from error

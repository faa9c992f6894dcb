"""Which of the catalog's libraries a process maps, and which a thread is in."""

from collections.abc import Collection, Iterator

from ebpf_trace.catalog.model import Api
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.look import Look
from ebpf_trace.process.stacks.modules import Module


def mapped_apis(image: ProcessImage, names: Collection[str]) -> Iterator[tuple[Module, Api]]:
    """The functions of these libraries, in the executable and in files named after one. Python maps too many others."""
    for module, _ in image.loaded:
        if module.elf.is_executable or any(name in module.file.name for name in names):
            yield from ((module, api) for api, _ in module.apis.values() if api.lib in names)


def libraries_on_stack(image: ProcessImage, look: Look) -> set[str]:
    modules = {loaded.module for frame in look.stack.frames if (loaded := image.at(frame.inside))}
    return {api.lib for module in modules if not module.is_users for api, _ in module.apis.values()}

"""Recovers what a hung call was given: its communicator, peer, tag and root, or its requests."""

from dataclasses import replace

from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.look import Look
from ebpf_trace.profile.model import InFlight
from ebpf_trace.stuck.mpi_arguments import peer_and_tag


def with_arguments(call: InFlight, image: ProcessImage, look: Look) -> InFlight:
    """`look` shows the thread in the call. What cannot be recovered is left as it is."""
    if not look.call or look.call.api.name != call.name:
        return call
    peer, tag = peer_and_tag(image, look.call, look.call.caller.pc)
    return replace(call, peer=peer, tag=tag)

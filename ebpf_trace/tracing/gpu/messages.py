"""What the NVML child tells the tracer, one line of JSON at a time. A figure that NVML refuses is None."""

from msgspec import Struct

EVERY_S = 0.5
"""NVML averages a GPU's use over 1/6 s to 1 s, by model."""


class Context(Struct, frozen=True):
    pid: int
    memory_bytes: int | None
    through_mps: bool = False
    """Its kernels count as those of the MPS server."""


class Device(Struct, frozen=True):
    """What a process can have a context on: a GPU, or one MIG device of it."""

    uuid: str
    mig: int | None
    instance: int | None
    """The ID of a MIG device's GPU instance, which an Xid error may name."""
    model: str | None
    total_memory_bytes: int | None
    contexts: tuple[Context, ...] | None


class Reading(Struct, frozen=True, tag=True):
    """One GPU, at one moment."""

    index: int
    devices: tuple[Device, ...]
    use: float | None
    use_by_pid: dict[int, float] | None
    """Since the last reading. Only the proportions are used, as the samples cover another time than `use`."""
    power_w: float | None
    power_limit_w: float | None
    clock_mhz: int | None
    max_clock_mhz: int | None
    reasons: tuple[str, ...] | None
    """Why the clock is lowered: `profile.gpus.REASONS`, or "idle"."""
    xids_watched: bool


class Started(Struct, frozen=True, tag=True):
    driver: str | None
    gpus: int


class Failed(Struct, frozen=True, tag=True):
    index: int | None
    """None if NVML could not be started."""
    why: str
    lost: bool = False


class XidEvent(Struct, frozen=True, tag=True):
    index: int
    instance: int | None
    code: int


Message = Reading | Started | Failed | XidEvent

"""Runs the live view: snapshots on one thread, keys and drawing on the other."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ebpf_trace.errors import TraceError
from ebpf_trace.profile.model import Profile
from ebpf_trace.views.live.frame import Frame
from ebpf_trace.views.live.listings import listing
from ebpf_trace.views.live.screen import Feed, screen
from ebpf_trace.views.live.state import State, press
from ebpf_trace.views.live.terminal import Gone, Terminal

CPU_SHARE = 0.02
"""The share of one core that taking snapshots may use."""
_BURST_S = 0.25
"""Extra CPU time for the first snapshots, which also look up source lines and import modules."""
_TICK_S = 0.1
_PRINTING_INTERVAL_S = 5.0


def run(snapshot: Callable[[], Profile], done: threading.Event, interval_s: float = 1.0) -> None:
    """Returns on `q`, when `done` is set, or when the terminal has gone.

    A TraceError from `snapshot` is shown above the last good frame, and the next snapshot is tried all the same.
    """
    with suppress(Gone), Terminal() as terminal:
        sampler = _Sampler(snapshot, interval_s if terminal.addressable else max(interval_s, _PRINTING_INTERVAL_S))
        sampler.start()
        try:
            _interact(terminal, sampler, done)
        finally:
            sampler.ending.set()


def _interact(terminal: Terminal, sampler: "_Sampler", done: threading.Event) -> None:
    state, feed = State(), sampler.feed
    drawn = None
    while not done.is_set() and not state.quit:
        if sampler.failure:
            raise sampler.failure
        visible = terminal.attend()
        sampler.wanted = visible and not (state.paused and feed.frame)
        feed = sampler.feed if sampler.wanted else feed
        width, height = terminal.size()
        showing = (feed, state, width, height)
        if visible and (terminal.stale or showing != drawn) and (terminal.addressable or feed.frame or feed.error):
            terminal.draw(screen(feed, state, width, height, terminal.keyboard))
            drawn = showing
        for key in terminal.keys(_TICK_S):
            state = press(state, key, listing(feed.frame, state, width), max(height // 2, 1))


class Allowance:
    """Spaces snapshots so that, over time, they take no more than their share of a core."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._credit_s = _BURST_S

    def wait_after(self, cpu_s: float) -> float:
        self._credit_s -= cpu_s
        wait_s = max(self._interval_s, -self._credit_s / CPU_SHARE)
        self._credit_s = min(self._credit_s + wait_s * CPU_SHARE, _BURST_S)
        return wait_s


class _Sampler(threading.Thread):
    def __init__(self, snapshot: Callable[[], Profile], interval_s: float) -> None:
        super().__init__(name="live view", daemon=True)
        self._snapshot = snapshot
        self._allowance = Allowance(interval_s)
        self.feed = Feed()
        self.failure: Exception | None = None
        self.wanted = True
        self.ending = threading.Event()

    def run(self) -> None:
        wait_s = 0.0
        while not self.ending.wait(wait_s):
            wait_s = _TICK_S
            if self.wanted:
                try:
                    wait_s = self._sample()
                except Exception as error:
                    self.failure = error
                    return

    def _sample(self) -> float:
        began_s = time.thread_time()
        frame, error = self.feed.frame, None
        try:
            profile = self._snapshot()
            # Prometheus has nothing new between two scrapes, and rates over no time would all be unknown.
            if frame is None or profile.end_time != frame.profile.end_time:
                frame = Frame(profile, frame)
        except TraceError as failure:
            error = str(failure)
        wait_s = self._allowance.wait_after(time.thread_time() - began_s)
        self.feed = Feed(frame, wait_s, error)
        return wait_s

"""Makes a small program from a seed, as a script for tests/programs/generated/interpreter.c.

Every script is a correct program: it cannot deadlock, and its lines of output differ between runs only in their order.
"""

import random
import signal
from dataclasses import dataclass, replace

_MAX_DEPTH = 6
_MAX_STEPS = 60
_MAX_HOLDS = 40
"""Processes, execs and library loads. Each stops the program for some milliseconds."""
_MAX_CALLS = 120_000
_MAX_REPEATS = 24

_CALLS = {"barrier": 6, "leaf": 6, "lock": 3}
_BLOCKS = {"apply": 5, "task": 3, "parallel": 4, "threads": 3, "signal": 3, "catch": 3, "repeat": 2, "ticking": 2}
_CHILDREN = {"fork": 3, "vfork": 2, "spawn": 1}
_ENDINGS = {"exec": 2, "exit": 0.5, "die": 0.5}
_OTHERS = {"load": 4, "callbacks": 1, "sleep": 1, "jump": 8, "exchange": 10}
_WEIGHTS = _CALLS | _BLOCKS | _CHILDREN | _ENDINGS | _OTHERS
_IN_A_NEW_IMAGE = frozenset(_WEIGHTS) - {"jump", "exchange"}
_AFTER_VFORK = frozenset({*_CALLS, *_ENDINGS, "apply"}) - {"die"}
_KEEP_THE_CATCHER = ("apply", "signal", "repeat")
"""`jump` may leave these steps. The others would be left with something to clean up."""


@dataclass(frozen=True)
class _Scope:
    """What the steps of one block may be."""

    allowed: frozenset[str]
    depth: int = 0
    repeats: int = 1
    """How often the block runs, over all threads and processes."""
    has_pool: bool = True
    """Whether libgomp may start threads. Those of its pool do not survive a fork or a dlclose."""
    gomp_loaded: bool = False


def script(seed, mpi=False):
    allowed = _IN_A_NEW_IMAGE - {*_CHILDREN, *_ENDINGS} | {"exchange"} if mpi else _IN_A_NEW_IMAGE
    writer = _Writer(random.Random(seed))
    writer.block(_Scope(allowed))
    return "".join(writer.lines)


class _Writer:
    def __init__(self, chance):
        self.lines = []
        self._chance = chance
        self._holds_left = _MAX_HOLDS
        self._calls_left = _MAX_CALLS

    def block(self, scope):
        count = self._chance.randint(1, 4) if scope.depth else self._chance.randint(4, 8)
        for index in range(count):
            words = sorted(self._possible(scope, is_last=index == count - 1))
            [word] = self._chance.choices(words, [_WEIGHTS[word] for word in words])
            if word == "callbacks":
                self._burst_of_callbacks(scope)
                continue
            number = self._number(word, scope)
            self.lines.append(f"{'  ' * scope.depth}{word} {number}\n")
            if word in (*_BLOCKS, *_CHILDREN, "exec", "load"):
                self.block(self._inside(word, number, scope))

    def _burst_of_callbacks(self, scope):
        """So many that the budget may sample the function that calls back."""
        times = min(int(10 ** self._chance.uniform(2, 4.3)), self._calls_left // (3 * scope.repeats))
        self._calls_left -= 3 * times * scope.repeats
        steps = [f"repeat {times}", f"{self._chance.choice(['apply', 'task', 'parallel'])} 1", "leaf 1"]
        self.lines += (f"{'  ' * depth}{step}\n" for depth, step in enumerate(steps, scope.depth))

    def _possible(self, scope, is_last):
        words = set(scope.allowed)
        if scope.depth >= _MAX_DEPTH or len(self.lines) >= _MAX_STEPS:
            words -= {*_BLOCKS, *_CHILDREN, "exec", "load"}
        if self._holds_left < scope.repeats:
            words -= {*_CHILDREN, "exec", "load"}
        return words if is_last else words - {*_ENDINGS, "jump"}

    def _number(self, word, scope):
        chance, most = self._chance, max(_MAX_REPEATS // scope.repeats, 1)
        if word in _CALLS:
            burst = chance.random() < 0.12
            calls = min(int(10 ** chance.uniform(*(3, 5) if burst else (0, 2))), self._calls_left // scope.repeats)
            self._calls_left -= calls * scope.repeats
            return max(calls, 1)
        if word == "fork":  # From five processes on, they share one link.
            number = min(chance.choice([1, 1, 2, 6]), most, self._holds_left // scope.repeats)
            self._holds_left -= number * scope.repeats
            return number
        if word in ("vfork", "spawn", "exec", "load"):
            self._holds_left -= scope.repeats
        choices = {
            "repeat": [min(count, most) for count in (2, 3, 8)],
            "threads": [min(count, most) for count in (1, 2, 4)],
            "parallel": [min(count, most) for count in (1, 2, 3)] if scope.has_pool else [1],
            "load": [0, 1],  # libcallee or libgomp
            "ticking": [5, 50],
            "sleep": [1, 5, max(60 // scope.repeats, 1)],
            "exchange": [1, 7, 40],
            "exit": [0, 3],
            "die": [int(signal.SIGKILL), int(signal.SIGTERM)],
        }
        return chance.choice(choices.get(word, [1]))

    def _inside(self, word, number, scope):
        copies = number if word in ("repeat", "threads", "parallel", "fork") else 1
        scope = replace(scope, depth=scope.depth + 1, repeats=scope.repeats * copies)
        if word in ("exec", "spawn"):
            return _Scope(_IN_A_NEW_IMAGE, scope.depth, scope.repeats)
        allowed = scope.allowed if word in _KEEP_THE_CATCHER else scope.allowed - {"jump"}
        if word in ("threads", "parallel"):
            allowed -= {"exchange"}
        if word in ("threads", "parallel") and number > 1:
            # A fork during another thread's dlopen copies a loader that is half done. An ending cuts a call short.
            allowed -= {*_ENDINGS, "ticking", self._chance.choice(["fork", "load"])}
        match word:
            case "catch":
                allowed |= {"jump"}
            case "ticking":
                allowed -= {*_ENDINGS, "ticking"}
            case "task":
                allowed -= {"barrier"}
            case "threads":
                scope = replace(scope, has_pool=not scope.gomp_loaded)
            case "load" if number:
                scope = replace(scope, has_pool=False, gomp_loaded=True)
            case "fork" | "vfork":
                # Where the parent has other threads, the child would wait for them at a barrier.
                allowed = (allowed if "exit" in allowed else allowed - {"barrier"}) | {*_ENDINGS}
                allowed &= _AFTER_VFORK if word == "vfork" else allowed
                scope = replace(scope, has_pool=False)
        return replace(scope, allowed=allowed)

"""Runs one seed's program untraced and traced, and checks the trace against the program's own count of its calls."""

import os
import random
import shutil
import signal
import struct
import subprocess
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.generated.scripts import script
from tests.harness import PATIENCE_S, Run, mpirun, running, started, trace, tracer_below, until
from tests.paths import PROGRAMS, system_library

FUNCTIONS = (
    *("GOMP_barrier", "GOMP_parallel", "GOMP_task", "omp_init_lock", "omp_set_lock", "omp_unset_lock"),
    *("callee_leaf", "callee_apply", "MPI_Allreduce", "MPI_Sendrecv"),
)
_USED = struct.Struct("l")
_RECORD = struct.Struct(f"{2 + len(FUNCTIONS)}l")
_BUILDS = {
    "shared": ["gcc", "-lgomp"],
    "static": ["gcc", "-l:libgomp.a"],
    "alternate-stack": ["gcc", "-lgomp", "-DALTERNATE_STACK"],
    "mpi": ["mpicc.openmpi", "-lgomp", "-DWITH_MPI"],
}
_OPTIONS = {"--exact": 0.6, "--return-probes=never": 0.2, "--links=multi": 0.15, "--timeline=/dev/null": 0.1}
"""With the share of seeds that get each."""


@dataclass(frozen=True)
class Case:
    script: str
    build: str = "shared"
    options: tuple[str, ...] = ("--exact",)
    kill_after_s: float | None = None
    """When to kill the tracer, from the program's start."""

    @classmethod
    def of(cls, seed):
        chance = random.Random(f"case {seed}")
        build = "mpi" if seed % 25 == 4 else chance.choice(["shared"] * 4 + ["static", "alternate-stack"])
        options = tuple(option for option, share in _OPTIONS.items() if chance.random() < share)
        kill_after_s = 10 ** chance.uniform(-3, -0.5) if seed % 7 == 3 else None
        return cls(script(seed, mpi=build == "mpi"), build, options, kill_after_s)

    def __str__(self):
        killed = f", tracer killed after {self.kill_after_s:.3f} s" if self.kill_after_s else ""
        return f"{self.build} build, options {' '.join(self.options) or 'none'}{killed}\n{self.script}"


class Workshop:
    """Builds the interpreter in an empty folder, on copies of the libraries that no other process maps."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._ledger = folder / "ledger"
        self._env = {"LD_LIBRARY_PATH": str(folder / "linked")}
        (folder / "linked").mkdir()
        shutil.copy(system_library("libgomp.so.1"), folder / "linked/libgomp.so.1")
        self._compile("gcc", "callee.c", "linked/libcallee.so", "-shared", "-fPIC")
        shutil.copytree(folder / "linked", folder / "loaded")

    def _compile(self, compiler, source, output, *flags):
        source = PROGRAMS / "generated" / source
        subprocess.run([compiler, "-O2", "-g", source, "-o", output, *flags], cwd=self._folder, check=True)

    def check(self, case):
        """Raises AssertionError if tracing harmed the program or miscounted. Returns the number of rows by kind."""
        command = self._command(case)
        options = ("--lib", "omp,mpi", "--probe", "libcallee.so:callee_*", *case.options)
        self._ledger.write_bytes(b"")
        with running(*command, env=self._env, stderr=subprocess.PIPE) as process:
            untraced = _ended(process)
        assert not untraced.stderr, f"the program is wrong: {untraced.stderr}"

        self._ledger.write_bytes(b"")
        if case.kill_after_s is None:
            traced = trace(*command, options=options, env=self._env)
        else:
            traced = self._with_tracer_killed(command, options, case.kill_after_s)
        assert traced.status == untraced.status, f"status {traced.status}, not {untraced.status}\n{traced.stderr}"
        differing = Counter(traced.stdout.splitlines())
        differing.subtract(untraced.stdout.splitlines())
        assert not any(differing.values()), f"extra output {+differing}, missing output {-differing}\n{traced.stderr}"
        assert "Traceback" not in traced.stderr, traced.stderr
        return Counter() if case.kill_after_s else _check_rows(traced, self._true_calls())

    def _command(self, case):
        program = self._folder / case.build
        if not program.exists():
            compiler, *flags = _BUILDS[case.build]
            self._compile(compiler, "interpreter.c", program, "-pthread", "-Llinked", "-lcallee", *flags)
        (self._folder / "script").write_text(case.script)
        command = [program, self._folder / "script", self._ledger, self._folder / "loaded"]
        return mpirun("openmpi", *command) if case.build == "mpi" else command

    def _with_tracer_killed(self, command, options, delay_s):
        with started(*command, options=options, env=self._env) as process:
            tracer = os.pidfd_open(tracer_below(process.pid))
            until(lambda: self._ledger.stat().st_size or process.poll() is not None)
            time.sleep(delay_s)
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(tracer, signal.SIGKILL)
            os.close(tracer)
            return _ended(process)

    def _true_calls(self):
        """By PID and function. A process has one record for each image that it ran."""
        ledger = self._ledger.read_bytes()
        [used] = _USED.unpack_from(ledger)
        calls = Counter()
        for pid, _, *counts in _RECORD.iter_unpack(ledger[_USED.size :][: used * _RECORD.size]):
            calls.update({(pid, name): count for name, count in zip(FUNCTIONS, counts, strict=True) if count})
        return calls


def _ended(process):
    stdout, stderr = process.communicate(timeout=PATIENCE_S)
    status = process.returncode
    return Run(128 - status if status < 0 else status, stdout, stderr, None)


def _check_rows(run, true_calls):
    rows, unfinished = defaultdict(list), Counter()
    for process in run.processes:
        unfinished.update((process["pid"], call["name"]) for call in process["in_flight"])
        for row in process["functions"]:
            if row["name"] in FUNCTIONS:
                rows[process["pid"], row["name"]].append(row)
    kinds, faults = Counter(), []
    for pid, name in sorted({*rows, *true_calls}):
        found, truth = rows[pid, name], true_calls[pid, name]
        counted = sum(row["calls"] for row in found) + unfinished[pid, name]
        if not found and counted != truth:
            kind, is_right = "lost", any(run.profile["lost"].values())
        elif all(row["exact"] for row in found):
            kind, is_right = "exact", counted == truth
        else:
            kind, is_right = "sampled" if any(row["sampled"] for row in found) else "marked", counted <= truth
        kinds[kind] += 1
        if not is_right:
            faults.append(f"PID {pid} called {name} {truth} times: {f'{counted}, {kind}' if found else 'no row'}")
    assert not faults, "\n".join([*faults, run.notes])
    return kinds

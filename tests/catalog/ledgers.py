"""Holding a profile against what a program said of its own calls: see tests/programs/ledger.h."""

from collections import Counter, defaultdict

from tests.harness import trace

UNKNOWN = -1
ALL = ("--exact", "--lib", "cuda,cudart,mpi,shmem,omp")


def traced(folder, *command, options=("--exact",), env=None):
    """A run in that folder which succeeded, and lost nothing."""
    run = trace(*command, options=options, env=env, cwd=folder)
    assert run.status == 0, run.stdout + run.stderr
    assert not any(run.profile["lost"].values())
    return run


def table(process, lib):
    """By name: (calls, bytes)."""
    rows = [row for row in process["functions"] if row["lib"] == lib]
    assert [row["name"] for row in rows if not row["exact"]] == []
    return {row["name"]: (row["calls"], row["bytes"]) for row in rows}


def peers(process):
    """By (world rank, inbound): (calls, bytes)."""
    return {(peer["rank"], peer["inbound"]): (peer["calls"], peer["bytes"]) for peer in process["peers"]}


class Ledger:
    def __init__(self, folder, process):
        self._entries = defaultdict(lambda: defaultdict(list))
        for line in (folder / f"ledger.{process['pid']}").read_text().splitlines():
            kind, name, number = line.split()
            self._entries[kind][name].append(int(number))

    @property
    def table(self):
        plain = {name: (len(calls), None) for name, calls in self._entries["call"].items()}
        return plain | {name: _summed(sizes) for name, sizes in self._entries["move"].items()}

    @property
    def peers(self):
        return {
            (int(rank), kind == "from"): _summed(sizes)
            for kind in ("to", "from")
            for rank, sizes in self._entries[kind].items()
        }

    @property
    def directions(self):
        """By function: the bytes that it copied in each direction."""
        copied = defaultdict(dict)
        for direction in ("HtoD", "DtoH", "DtoD", "HtoH", "unified"):
            for name, sizes in self._entries[direction].items():
                copied[name][direction] = sum(sizes)
        return copied

    def sizes(self, name):
        return Counter(self._entries["move"][name])


def _summed(sizes):
    return len(sizes), None if UNKNOWN in sizes else sum(sizes)

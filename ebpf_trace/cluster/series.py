"""A job's series, turned back into the rows and ranks of a profile."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil, inf, sqrt
from typing import NamedTuple

from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.cluster import PORT
from ebpf_trace.cluster.query import Prometheus, Sample
from ebpf_trace.profile import histogram, whereabouts
from ebpf_trace.profile.histogram import LATENCY, Buckets
from ebpf_trace.profile.model import FunctionRow, InFlight, Kernel, Neighbour, Process, Region, RegionCall, ThreadTime
from ebpf_trace.profile.stacks import STATES
from ebpf_trace.profile.sums import undertimed

_FUNCTION = ("lib", "function", "category")
_Key = tuple[str, ...]
_LONGEST_S = 1e9
"""No job runs for this long, and no range in a query may be much longer."""


def host_of(instance: str) -> str:
    return instance.removesuffix(f":{PORT}")


def _ns(seconds: float) -> int:
    return round(seconds * 1e9)


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def number_in(label: str | None) -> int | None:
    return int(label) if label and label.isdecimal() and len(label) < 11 else None


def _key(labels: dict[str, str], names: Iterable[str]) -> _Key:
    return tuple(labels.get(name, "") for name in names)


class RankSplit(NamedTuple):
    thread_times: tuple[ThreadTime, ...] = ()
    neighbours: tuple[Neighbour, ...] = ()
    """These say only how much of the preempting was the job's own. They have no name, and their CPU is not known."""


@dataclass(frozen=True, slots=True)
class JobSeries:
    """Queries one job's series at one moment. Prometheus adds up the nodes, so that the answers stay small."""

    server: Prometheus
    matchers: str
    at: float

    def _metric(self, name: str) -> str:
        return f"ebpf_trace_{name}{{{self.matchers}}}"

    def _by(self, names: _Key, expression: str) -> dict[_Key, float]:
        samples = self.server.query(f"sum by ({','.join(names)}) ({expression})", self.at)
        return {_key(labels, names): value for labels, value in samples}

    def sums(self, metric: str, *names: str) -> dict[_Key, float]:
        return self._by(names, self._metric(metric))

    def over_time(self, function: str, metric: str, window_s: int, *names: str) -> dict[_Key, float]:
        """`function` is "avg", "last" or the like."""
        return self._by(names, f"{function}_over_time({self._metric(metric)}[{window_s}s])")

    def largest(self, metric: str) -> float | None:
        return self.server.by("", f"max({self._metric(metric)})", self.at).get("")

    def of_its_nodes(self, expression: str) -> str:
        """Restricts an expression to the series that come from the job's nodes."""
        return f"(({expression}) and on (instance) {self._metric('processes')})"

    def lost(self, seconds: float) -> dict[str, int]:
        """What the job's nodes lost in the last `seconds`, or since their exporters started.

        It subtracts two samples, because increase() would extrapolate.
        """
        lost, start = "ebpf_trace_lost_total", "ebpf_trace_start_time_seconds"
        ago = f"offset {ceil(min(seconds, _LONGEST_S)) or 1}s"
        since = f"(({lost} - {lost} {ago}) and on (instance) ({start} == {start} {ago})) or {lost}"
        return {reason: round(number) for (reason,), number in self._by(("reason",), self.of_its_nodes(since)).items()}

    def _histograms(self) -> dict[_Key, dict[float, float]]:
        counts: defaultdict[_Key, dict[float, float]] = defaultdict(dict)
        for (*names, label), count in self.sums("call_duration_seconds_bucket", *_FUNCTION, "le").items():
            with suppress(ValueError):
                if (bound := float(label)) == inf or 0 < bound < _LONGEST_S:
                    counts[tuple(names)][bound] = count
        return counts

    def functions(self) -> Iterator[FunctionRow]:
        inexact = self.sums("inexact", *_FUNCTION, "reason")
        bounds = self._lower_bounds()
        seconds, errors, payload, untimed, unsized, spin, missed_calls, missed_seconds = (
            self.sums(metric, *_FUNCTION)
            for metric in (
                *("call_duration_seconds_sum", "errors_total", "bytes_total", "untimed_calls_total"),
                *("unsized_calls_total", "spin_seconds_total"),
                *("estimated_missed_calls_total", "estimated_missed_seconds_total"),
            )
        )
        for key, cumulative in self._histograms().items():
            latency = _buckets(cumulative)
            untimed_calls = round(untimed.get(key, 0))
            calls = histogram.count(latency) + untimed_calls
            sampled = (*key, "sampled") in inexact
            best_calls = calls + round(missed_calls.get(key, 0))
            best_ns = _ns(sum(part.get(key, 0) for part in (seconds, spin, missed_seconds)))
            calls_bound, time_bound = ((key, figure) in bounds for figure in ("calls", "time"))
            yield FunctionRow(
                lib=key[0],
                name=key[1],
                category=key[2],
                calls=calls,
                exact=not sampled and (*key, "missed") not in inexact,
                errors=_whole(errors.get(key)),
                total_ns=_ns(seconds.get(key, 0)) if latency else None,
                latency=latency,
                untimed_calls=untimed_calls,
                spin_ns=_ns(spin.get(key, 0)),
                sized_bytes=_whole(payload.get(key)),
                unsized_calls=round(unsized.get(key, 0)),
                sampled=sampled,
                estimated_calls=best_calls if sampled and not calls_bound else None,
                estimated_ns=best_ns if sampled and not time_bound else None,
                least_calls=best_calls if calls_bound else None,
                least_ns=best_ns if time_bound else None,
            )

    def _lower_bounds(self) -> set[tuple[tuple[str, ...], str]]:
        """Each function, with "calls" or "time", for which some node has only a lower bound."""
        marked = self.sums("inexact", *_FUNCTION, "lower_bound")
        return {(key[:-1], figure) for key in marked for figure in key[-1].split(",")}

    def longest_calls(self) -> Iterator[FunctionRow]:
        """One row for each function, holding only `max_ns`: a lower bound on the function's longest finished call."""
        seconds = self.sums("call_duration_seconds_sum", *_FUNCTION)
        for key, cumulative in self._histograms().items():
            longest_s = _longest_s(cumulative, seconds.get(key, 0))
            yield FunctionRow(lib=key[0], name=key[1], category=key[2], max_ns=_ns(longest_s))

    def kernels(self) -> Iterator[Kernel]:
        seconds = self.sums("kernel_launch_seconds_total", "kernel")
        for key, launches in self.sums("kernel_launches_total", "kernel").items():
            yield Kernel(key[0], round(launches), _ns(seconds.get(key, 0)))

    def regions(self, rows: Iterable[FunctionRow] = ()) -> Iterator[Region]:
        flawed = undertimed(rows)
        seconds, inexact = self.sums("region_seconds_total", "region"), self.sums("region_inexact", "region")
        inside = defaultdict(list)
        for (path, lib, name), time in self.sums("region_function_seconds_total", "region", "lib", "function").items():
            inside[path].append(RegionCall(lib, name, 0, _ns(time), (lib, name) not in flawed))
        for key, calls in self.sums("region_calls_total", "region").items():
            *parents, name = key[0].split("/")
            time_ns, exact, functions = _ns(seconds.get(key, 0)), key not in inexact, tuple(inside[key[0]])
            yield Region(name, round(calls), time_ns, tuple(parents), exact=exact, functions=functions)

    def ranks(self) -> Iterator[Process]:
        """One entry for each rank, and for each node one more that stands for its processes with no rank."""
        names = ("instance", "rank")
        waited = self.sums("rank_wait_seconds_total", *names)
        missed = self.sums("rank_estimated_missed_wait_seconds_total", *names)
        bound = any(
            figure == "time" and lib in with_role(Role.RANKS) and category != "other"
            for (lib, _, category), figure in self._lower_bounds()
        )
        ages = self.server.query(self._metric("oldest_call_age_seconds"), self.at)
        running = {_key(age.labels, names): age for age in ages}
        places = self.server.query(self._metric("rank_quiet_seconds"), self.at)
        quiet = {_key(place.labels, names): place for place in places}
        on_node = self.server.by("instance", f"min by (instance) ({self._metric('quiet_seconds')})", self.at)
        for key, observed in self.sums("rank_observed_seconds_total", *names).items():
            process = Process(
                pid=None,
                comm="?",
                rank=number_in(key[1]),
                host=host_of(key[0]),
                observed_ns=_ns(observed),
                ended=key not in running,
                in_flight=_in_flight(running.get(key)),
                stated_waiting_ns=_ns(waited[key] + missed.get(key, 0)) if key in waited else None,
                stated_waiting_sampled=bool(missed.get(key)),
                stated_waiting_is_bound=bound,
                # A rank with no series of its own has been quiet for at least as long as its node's busiest.
                quiet_ns=_ns(on_node[key[0]]) if key in running and key[0] in on_node else None,
            )
            yield _with_whereabouts(process, quiet[key]) if key in quiet and key in running else process

    def recent_waiting(self, window: str) -> dict[tuple[str, int | None], float]:
        """By host and rank, the share of the window spent waiting. A restart of an exporter does not disturb it."""
        waited, missed, observed = (
            f"rate({self._metric(f'rank_{name}_seconds_total')}[{window}])"
            for name in ("wait", "estimated_missed_wait", "observed")
        )
        shares = self._by(("instance", "rank"), f"({waited} + {missed}) / ({observed} > 0)")
        return {(host_of(instance), number_in(rank)): share for (instance, rank), share in shares.items()}

    def splits(self, window: str | None = None) -> dict[tuple[str, int | None], RankSplit]:
        """By host and rank, the split of its time in the window, or of all its time."""

        def read(name: str, *more: str) -> dict[_Key, float]:
            counter = self._metric(f"rank_{name}_total")
            return self._by(("instance", "rank", *more), f"increase({counter}[{window}])" if window else counter)

        def times_ns(seconds: dict[_Key, float], key: _Key) -> dict[str, int]:
            return {f"{state}_ns": _ns(seconds.get((*key, state), 0)) for state in STATES}

        leads, others = read("state_seconds", "state"), read("other_threads_seconds", "state")
        faults, by_job = read("page_faults"), read("preempted_by_job_seconds")
        found = {}
        for key, samples in read("samples").items():
            lead = ThreadTime(
                "lead", None, round(samples), **times_ns(leads, key), page_faults=round(faults.get(key, 0))
            )
            rest = ThreadTime("worker", **times_ns(others, key))
            by_job_ns = _ns(by_job.get(key, 0))
            by_others_ns = max(lead.preempted_ns + rest.preempted_ns - by_job_ns, 0)
            found[host_of(key[0]), number_in(key[1])] = RankSplit(
                (lead, rest) if (*key, "user") in others else (lead,),
                (Neighbour(None, None, 0, by_job_ns, same_job=True), Neighbour(None, None, 0, by_others_ns)),
            )
        return found


def _in_flight(age: Sample | None) -> tuple[InFlight, ...]:
    if age is None or "function" not in age.labels:
        return ()
    lib, name, category = _key(age.labels, _FUNCTION)
    return (InFlight(lib, name, _ns(age.value), category, peer=number_in(age.labels.get("peer"))),)


def _with_whereabouts(process: Process, quiet: Sample) -> Process:
    """Only the oldest call's age is exported. Another wait has lasted for as long as the rank has been quiet."""
    process = replace(process, quiet_ns=_ns(quiet.value))
    if not (found := whereabouts.from_label(quiet.labels.get("whereabouts", ""))):
        return process
    oldest = {call.name: call.age_ns for call in process.in_flight}
    # Of two threads in one function, a service thread is the one that has waited longer.
    calls = [replace(call, age_ns=oldest.pop(call.name, process.quiet_ns)) for call in reversed(found.in_flight)]
    return replace(
        process,
        in_flight=tuple(reversed(calls)) or process.in_flight,
        site=found.site,
        quiet_state=found.quiet_state,
        waits_for=found.waits_for,
        thread_stacks=found.thread_stacks,
        free_threads=found.free_threads,
        lost_ranks=found.lost_ranks,
        communicators=found.communicators,
    )


def _longest_s(cumulative: dict[float, float], total_s: float) -> float:
    """A lower bound on the longest call.

    A call in the highest bucket took longer than that bucket's lower bound, and those calls together took at least the
    time that the lower buckets cannot account for.
    """
    longest_s = lower = below = others_s = 0.0
    for upper, count in sorted(cumulative.items()):
        if count > below:
            longest_s = max(lower, min((total_s - others_s) / (count - below), upper))
            others_s += (count - below) * upper
        lower, below = upper, max(count, below)
    return longest_s


def _buckets(cumulative: dict[float, float]) -> Buckets:
    """Converts an exporter's histogram to the latency scheme. Each bucket's calls go to its geometric middle."""
    buckets = []
    lower, below = 0.0, 0.0
    for upper, count in sorted(cumulative.items()):
        if count > below:
            middle = 2 * lower if upper == inf else sqrt(lower * upper) or upper / 2
            buckets.append((LATENCY.index(_ns(middle)), round(count - below)))
        lower, below = upper, max(count, below)
    return histogram.add([tuple(buckets)])

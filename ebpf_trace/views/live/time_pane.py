"""The pane of where one rank's time goes: its split, who preempts it, and its functions."""

from functools import lru_cache, partial

from ebpf_trace.analysis import account, words
from ebpf_trace.text import printable
from ebpf_trace.views import spent, units
from ebpf_trace.views.grid import Cell, Column, Line, Row, Table, apart, lay_out
from ebpf_trace.views.live import charts
from ebpf_trace.views.live.frame import Frame, Rank

_STYLES = {"waiting": "cyan", "user": "green", "kernel": "yellow", "io": "magenta", "sleep": "blue"}
_NEIGHBOURS = 2


def time_pane(frame: Frame, rank: Rank, width: int, height: int) -> list[Line]:
    process = rank.process
    who = words.who([process]) + (f" of {rank.job}" if rank.job else "")
    title = [(printable(who), "bold"), (printable(f" on {process.host}") if process.host else "", "dim")]
    lines = [apart(title, [("estimated · ↑↓ another rank", "dim")], width)]
    if rank.split is None:
        return [*lines, [], [("Its time has not been sampled: it is too early, or --no-stacks was given.", "dim")]]
    split = _split(frame, rank)
    lines += lay_out(split.columns, split.rows, width)
    if rank.split.page_faults:
        faults = units.rate(rank.split.page_faults * 1e9 / rank.split.window_ns)
        lines.append([("page faults ", "dim"), (f"{faults} a second", "")])
    lines += (
        [("preempted: ", "dim"), (spent.preemption(each), "")] for each in spent.neighbours(process)[:_NEIGHBOURS]
    )
    functions = _functions(frame, frame.ranks.index(rank))
    if functions.rows and (room := height - len(lines) - 2) > 0:
        aside = f", {room} of {len(functions.rows):,}" * (room < len(functions.rows))
        lines.append([(f"functions, over the whole run and all threads{aside}", "dim")])
        lines += lay_out(functions.columns, functions.rows[:room], width)
    return lines


@lru_cache(maxsize=1)
def _functions(frame: Frame, index: int) -> Table:
    return spent.own_code(account.stacks_of([frame.ranks[index].process]))


def _split(frame: Frame, rank: Rank) -> Table:
    """A row for each state that this rank or the median one has been in."""
    medians = frame.median_shares.get(rank.job, {})
    rows = []
    for state, title in spent.TITLES.items():
        now, overall = (split and split.share(state) for split in (rank.recent, rank.split))
        if overall or medians.get(state):
            bar = Cell(draw=partial(charts.bar, overall, style=_STYLES.get(state, "red")))
            cells = (Cell(title), *map(spent.estimate, (now, overall)), bar, spent.estimate(medians.get(state)))
            rows.append(Row((state,), cells))
    columns = (
        Column("state", left=True, least=9),
        Column("now", least=5, drop=2),
        Column("overall"),
        Column("", left=True, least=10, most=40, drop=3),
        Column("median rank", drop=1),
    )
    return Table(columns, tuple(rows)).without(*["median rank"] * (not medians))

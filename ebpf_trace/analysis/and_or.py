"""An AND/OR graph: which of its nodes can never go on, and which of those are the cause. All in linear time."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

Node = Hashable


class Needs(NamedTuple):
    """A node can go on once all of its options can, or once any of them can."""

    all: bool
    options: Sequence[Node]


Graph = Mapping[Node, Needs]
"""A node that is not a key needs nothing."""

NOTHING = Needs(True, ())
IMPOSSIBLE = Needs(False, ())


def never_released(graph: Graph) -> set[Node]:
    """Releases every node that can go on, then those that waited for it, and so on. Returns the rest."""
    missing = {node: len(needs.options) if needs.all else 1 for node, needs in graph.items()}
    waiters = defaultdict(list)
    for node, needs in graph.items():
        for option in needs.options:
            waiters[option].append(node)
    released = [node for node in {*graph, *waiters} if not missing.get(node)]
    for node in released:
        for waiter in waiters.get(node, ()):
            missing[waiter] -= 1
            if missing[waiter] == 0:
                released.append(waiter)
    return graph.keys() - released


def knots(graph: Graph, blocked: Collection[Node]) -> Iterator[set[Node]]:
    """The sets of blocked nodes that wait for each other and for no other blocked node. The rest queue behind them.

    They are the strongly connected components that no edge leaves, by Kosaraju's two passes.
    """
    onward = {node: [option for option in graph[node].options if option in blocked] for node in blocked}
    backward = defaultdict(list)
    for node, options in onward.items():
        for option in options:
            backward[option].append(node)
    placed: set[Node] = set()
    for start in reversed(_in_postorder(onward)):
        component = [] if start in placed else [start]
        placed.add(start)
        for node in component:
            fresh = set(backward[node]) - placed
            placed |= fresh
            component += fresh
        found = set(component)
        if found and all(option in found for node in found for option in onward[node]):
            yield found


def _in_postorder(onward: Mapping[Node, Sequence[Node]]) -> list[Node]:
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[tuple[Node, Iterator[Node]]] = [(None, iter(onward))]
    while path:
        for node in path[-1][1]:
            if node not in seen:
                seen.add(node)
                path.append((node, iter(onward[node])))
                break
        else:
            order.append(path.pop()[0])
    return order[:-1]

"""The capability tree: where each node stands in its picture, and the failures behind it."""

from collections.abc import Sequence
from itertools import pairwise

from trinity.ledger.records.episodes import Analysis, Behaviour, Node


def places_of(nodes: Sequence[Node]) -> dict[str, tuple[int, int]]:
    """Each node's column and row, depth first. A first child shares its parent's row."""
    in_order = sorted(nodes, key=lambda node: node.id.split(">"))
    places, row = {node.id: (0, 0) for node in in_order[:1]}, 0
    for before, node in pairwise(in_order):
        row += node.parent != before.id
        places[node.id] = node.id.count(">"), row
    return places


def failures_at(analysis: Analysis, node: Node) -> list[Behaviour]:
    """The failures on the node's tasks that its capability explains. The root has those that none explains."""
    on_tasks = (each for each in analysis.behaviours if each.task in node.tasks)
    return [each for each in on_tasks if each.capability == node.capability and each.accepted]

"""Source groups, and the split of a library into training and unseen tasks. Neither depends on the input's order."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from trinity.core.data import seed_for
from trinity.ledger.records.discovery import Gap


class CohortTask(NamedTuple):
    id: str
    direction: str
    group: str
    #: Audited, published and not already listed. Only such a task may be unseen.
    vouched: bool
    runnable: bool


class Split(NamedTuple):
    unseen: frozenset[str]
    gaps: tuple[Gap, ...]


def source_groups(ids: Iterable[str], links: Iterable[Collection[str]]) -> dict[str, str]:
    """Map each task to the smallest id in its connected component under `links`."""
    groups = {task: {task} for task in ids}
    for link in links:
        merged = {member for task in link for member in groups[task]}
        groups |= dict.fromkeys(merged, merged)
    return {task: min(group) for task, group in groups.items()}


def split(members: Collection[CohortTask], fraction: float, seed: int) -> Split:
    sizes = Counter(member.group for member in members)
    unseen: set[str] = set()
    gaps = []
    for direction in sorted({member.direction for member in members}):
        own = [member for member in members if member.direction == direction]
        own.sort(key=lambda member: (seed_for(seed, member.id), member.id))
        eligible = [member for member in own if member.vouched and sizes[member.group] == 1]
        wanted = min(len(own) - 1, max(1, round(len(own) * fraction)))
        # Training needs a task that can be run.
        if (runnable := [member for member in own if member.runnable]) and {*runnable} <= {*eligible}:
            eligible.remove(runnable[-1])
        unseen.update(member.id for member in eligible[:wanted])
        if len(eligible) < wanted:
            gaps.append(Gap(direction=direction, tasks=len(own), wanted=wanted, found=len(eligible)))
    return Split(frozenset(unseen), tuple(gaps))

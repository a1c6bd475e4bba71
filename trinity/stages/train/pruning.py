"""Before delivery, each part of the harness is taken out in turn, and stays out unless it earns its place."""

from collections.abc import Awaitable, Callable, Sequence

from trinity.harness.module import changed_parts, harness_of, parts_of
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.races import Races
from trinity.stages.train.screening import Screened
from trinity.stages.train.state import NodeState

#: Each part is tested on this many episodes, and once more if that leaves it in doubt.
PAIRS_A_PART = 16
#: A part that asks the model has to change what the agent does within this many episodes.
_ENOUGH_SAME = 8
#: In standard errors: a part with this lead needs no test of its own, and one with less than the other is in doubt.
_PROVEN, _EARNED = 1.5, 0.6


class Pruning:
    def __init__(self, node: NodeState, races: Races, record: Callable[[TrainingCandidate], Awaitable[None]]) -> None:
        self._node, self._races, self._record = node, races, record

    async def without_one_part(self, best: TrainingCandidate, parts: list[str]) -> TrainingCandidate | None:
        """Test the `parts`, and return `best` without the one that is least worth having. None if all earn a place.

        Only the parts that are still in doubt stay in `parts`. Two that do the same job each look useless beside the
        other, so they have to be tested again after one has gone.
        """
        removals = {self._without(best, name): name for name in parts if not self._is_proven(best, name)}
        await self._races.play_pairs([*removals], PAIRS_A_PART)
        await self._races.play_pairs([each for each in removals if self._is_in_doubt(each)], PAIRS_A_PART)
        for each in removals:
            await self._record(each)
        useless = [each for each, name in removals.items() if self._is_useless(best, name, each)]
        chosen = max(useless, key=lambda each: self._node.standings.lead(each, best).mean, default=None)
        parts[:] = [removals[each] for each in useless if each is not chosen]
        return chosen

    def _changes_of(self, best: TrainingCandidate, name: str) -> dict[TrainingCandidate, Sequence[str]]:
        """The changes in `best` that made this part, each with all the parts that it changed."""
        changes = (self._node.archive.candidates[number] for number in sorted(best.changes))
        made = {each: changed_parts(each.parent.harness, each.harness) for each in changes if each.parent}
        return {each: parts for each, parts in made.items() if name in parts}

    def _is_merged(self, best: TrainingCandidate, name: str) -> bool:
        return any(each.origin == "merge" for each in self._changes_of(best, name))

    def _is_proven(self, best: TrainingCandidate, name: str) -> bool:
        """Whether the part came alone and has won its own race clearly. One that asks the model is always tested."""
        changes, module = self._changes_of(best, name), best.harness.find(name)
        if (module and module.asks) or self._is_merged(best, name) or any(len(each) > 1 for each in changes.values()):
            return False
        return self._node.standings.ranking.worth(*(each.number for each in changes)).z >= _PROVEN

    def _without(self, best: TrainingCandidate, name: str) -> TrainingCandidate:
        """A part that came with others is expected to be worth an equal share of what they gained together."""
        node, changes = self._node, self._changes_of(best, name)
        reach = frozenset(task for each in changes for task in each.reach)
        alone = {each.number for each, parts in changes.items() if len(parts) == 1}
        shares = (
            node.standings.ranking.worth(each.number).mean / len(parts)
            for each, parts in changes.items()
            if len(parts) > 1
        )
        return node.add_candidate(
            best,
            harness_of(parts_of(best.harness) | {name: None}, best.harness.examples),
            "prune",
            f"remove {name}",
            Screened(reach=reach),
            read={case for each in changes for case in each.read},
            toggled=alone,
            expected=-sum(shares) * len(node.tasks) / max(len(reach & node.task_ids), 1),
        )

    def _is_in_doubt(self, removal: TrainingCandidate) -> bool:
        assert removal.parent is not None
        return abs(self._node.standings.lead(removal.parent, removal).z) < _EARNED

    def _is_useless(self, best: TrainingCandidate, name: str, removal: TrainingCandidate) -> bool:
        node, module = self._node, best.harness.find(name)
        pairs = node.standings.pairs(removal)
        if removal in node.archive.disqualified:
            return False
        is_silent = pairs.is_narrow and not pairs.touches_any
        changes_nothing = len(pairs.played) >= _ENOUGH_SAME and all(a.actions == b.actions for a, b in pairs.played)
        if is_silent or (module and module.asks and changes_nothing):
            return True
        # Drafts fix the same losses, so what one gained alone says little of what it adds to another.
        if self._is_merged(best, name) and len(pairs.played) >= _ENOUGH_SAME and pairs.lead.mean >= 0:
            return True
        # A few episodes cannot prove one part of a winning draft, so it stays unless it is likely not worth its price.
        lead, came_with_others = node.standings.lead(best, removal), bool(removal.expected)
        return lead.mean <= 0 if came_with_others and not (pairs.is_narrow and pairs.played) else lead.z < _EARNED

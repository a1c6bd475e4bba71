"""How candidates are raced: which episodes are played next, and when enough of them have been."""

import math
import random
from collections.abc import Sequence
from functools import partial

from trinity.core.concurrency import together
from trinity.core.data import Record, interleave, seed_for
from trinity.core.text import counted
from trinity.runtime.player import EpisodeSpec
from trinity.stages.train.archive import Slot, TrainingCandidate
from trinity.stages.train.pairs import TouchedPairs, mean_lead
from trinity.stages.train.standings import MOST_TRIALS
from trinity.stages.train.state import Match, NodeState

_LEAST_BATCH = 4
#: A race may take this many times the episodes that were planned for it.
_OVERRUN = 3
#: A batch is cheap if it cost less than this share of its episodes. The next one is then this many times as large.
_CHEAP, _CHEAP_GROWTH = 0.25, 4
#: To find this many episodes that a narrow change touches, its parent may play this share of the spare episodes. Every
#: later narrow change uses them too. The search for them ends if this many episodes in a row are not touched.
_WANTED_PAIRS, _SHARE_FOR_FINDING, _MOST_UNTOUCHED = 8, 0.25, 100
#: A change that was made for a world plays this many of its held-out cases, and as many real ones.
WORLD_PAIRS = 16

# The remaining constants are leads, in standard errors.
#: A race ends at these. They are lenient, because later episodes keep testing every change and can still undo it.
_AHEAD, _BEHIND = 0.5, -0.3
#: Later episodes say next to nothing of a narrow change, so its race asks for more. So does one that costs little.
_NARROW_DECIDED, _CHEAP_DECIDED = 1.3, 2.5
#: A change that was made for a world is out if it is this far behind on real cases. One loss in 16 is not enough.
_HARMS = -1


class Touched(Record):
    #: For each episode that was checked, "1" if the candidate would change it and otherwise "0".
    marks: str


class Races:
    def __init__(self, node: NodeState) -> None:
        self._node, self._archive = node, node.archive

    def batch_size(self, planned: int) -> int:
        """As many episodes as may be played at once. Where proposals cost little, few enough to end a race early."""
        most = planned if self._node.writing_cost() > planned else planned // 2
        return max(min(self._node.budget.concurrency, most), planned // 4, _LEAST_BATCH)

    async def check(self, candidate: TrainingCandidate) -> TouchedPairs:
        """Find out which of its parent's episodes a candidate would change, and give it the others. This is free."""
        assert candidate.parent is not None
        node, known, parents = self._node, self._archive.touches[candidate], self._archive.results[candidate.parent]
        slots = [slot for slot in parents if slot not in known and slot.task in node.task_ids]

        async def find() -> Touched:
            is_unchanged = partial(node.context.player.is_unchanged, candidate.harness)
            same = await together(is_unchanged(parents[slot].address) for slot in slots)
            return Touched(marks="".join("0" if each else "1" for each in same))

        if slots:
            # A module that ran out of time might not do so again, so a resume reads the answer from the journal.
            address = node.address.at(candidate=candidate.number, checked=len(known))
            touched = await node.context.journal.once("touched", address, Touched, find)
            self._archive.inherit(
                candidate, {slot: mark == "1" for slot, mark in zip(slots, touched.marks, strict=True)}
            )
        return node.standings.pairs(candidate)

    async def race(self, candidate: TrainingCandidate, rival: TrainingCandidate, planned: int, *, blind: bool) -> None:
        """Play batches until one of the two is likely ahead, or the race has had its share of the budget."""
        if rival is candidate.parent and (await self.check(candidate)).is_narrow:
            await self._race_narrow(candidate, planned)
            return
        node, size = self._node, self.batch_size(planned)
        end = self._archive.paid + _OVERRUN * planned
        while self._archive.paid < end and node.budget.spare > 0:
            before = self._archive.paid
            if not (played := await self.play_batch([candidate], rival, size, blind=blind)):
                return
            is_cheap, z = self._archive.paid - before < _CHEAP * played, node.standings.lead(candidate, rival).z
            if abs(z) >= _CHEAP_DECIDED or not (is_cheap or _BEHIND < z < _AHEAD):
                return
            size = self.batch_size(planned) * (_CHEAP_GROWTH if is_cheap else 1)

    async def race_in_worlds(self, candidate: TrainingCandidate) -> None:
        """Judge a change on held-out cases of the worlds that its proposer read, and guard it on real cases."""
        assert candidate.parent is not None
        node, archive, parent = self._node, self._archive, candidate.parent
        worlds = [each for each in reversed(archive.worlds_among(candidate.read)) if each.task in node.task_ids]
        held_out = interleave(*([spec for spec in each.cases if spec.case.id in each.held_out] for each in worlds))
        cases = [spec for spec in held_out if spec.case.id not in candidate.read][:WORLD_PAIRS]
        unplayed = [spec for spec in cases if not archive.has_had(parent.harness, Slot(spec.task.id, spec.case.id, 1))]
        await node.play_within_budget([(parent, spec) for spec in unplayed])

        touched, ids = self._unplayed(candidate, await self.check(candidate)), {spec.case.id for spec in cases}
        real = [slot for slot in touched if archive.results[parent][slot].world is None]
        random.Random(self._seed()).shuffle(real)
        slots = interleave([slot for slot in touched if slot.case in ids], real[:WORLD_PAIRS])
        await self._play([(candidate, node.spec_of(slot)) for slot in slots], paired=True)

        guard = [pair for pair in node.standings.pairs(candidate).played if pair[0].world is None]
        if mean_lead(guard).z <= _HARMS:
            archive.disqualified[candidate] = f"it does worse than its parent on {counted(len(guard), 'real case')}"

    async def halve(self, drafts: Sequence[TrainingCandidate], rival: TrainingCandidate, planned: int) -> None:
        """Let all drafts play the same cases, drop the worse half, and so on. Each round has the same budget."""
        node, left = self._node, [*drafts]
        a_round = len(drafts) * planned / max(math.ceil(math.log2(len(drafts))), 1)
        while len(left := [each for each in left if each not in self._archive.disqualified]) > 1:
            end = self._archive.paid + min(a_round, node.budget.spare)
            while (size := math.ceil((end - self._archive.paid) / len(left))) >= max(planned // 4, 2):
                if not await self.play_batch(left, rival, min(size, node.budget.concurrency), blind=True):
                    break
            ranked = node.standings.ranked()
            left = [each for each in ranked if each in left][: math.ceil(len(left) / 2)]

    async def play_batch(
        self, candidates: Sequence[TrainingCandidate], rival: TrainingCandidate, size: int, *, blind: bool
    ) -> int:
        """Let the candidates play `size` cases on which they can differ from the rival. Returns the episodes played."""
        standings = self._node.standings
        if not (candidates := [each for each in candidates if each not in self._archive.disqualified]):
            return 0
        cases = standings.cases_to_race(candidates, rival, size, self._seed(), blind=blind)
        # The rival's earlier results stand in for it, unless it has fewer of them or nobody has played the case.
        has_fewer = standings.episodes(rival) < standings.episodes(candidates[0])
        matches: list[Match] = []
        for spec in cases:
            matches += [(each, spec) for each in candidates]
            is_played = Slot(spec.task.id, spec.case.id, 1) in self._archive.results[rival]
            if not standings.has_result(spec) or (has_fewer and not (blind and is_played)):
                matches.append((rival, spec))
        return await self._play(matches)

    async def play_pairs(self, candidates: Sequence[TrainingCandidate], size: int) -> int:
        """Let each candidate play up to `size` of the episodes of its parent that it touches."""
        matches: list[Match] = []
        for candidate in candidates:
            slots = self._unplayed(candidate, await self.check(candidate))
            random.Random(self._seed()).shuffle(slots)
            matches += [(candidate, self._node.spec_of(slot)) for slot in slots[:size]]
        return await self._play(matches, paired=True)

    async def _race_narrow(self, candidate: TrainingCandidate, planned: int) -> None:
        """Race on the touched episodes, won ones too: replaying only losses would reward a mere second try."""
        assert candidate.parent is not None
        node, archive = self._node, self._archive
        for_finding = max(round(_SHARE_FOR_FINDING * node.budget.spare), planned)
        end = archive.paid + planned
        while archive.paid < end and node.budget.spare > 0 and candidate not in archive.disqualified:
            pairs = await self.check(candidate)
            if len(pairs.slots) < _WANTED_PAIRS and (cases := self._unseen_cases(candidate, pairs)[:for_finding]):
                before, for_finding = archive.paid, for_finding - len(cases)
                await node.play_within_budget([(candidate.parent, spec) for spec in cases[: node.budget.spare]])
                end += archive.paid - before
            elif await self.play_pairs([candidate], 2 * self.batch_size(planned)):
                if abs(node.standings.lead(candidate, candidate.parent).z) >= _NARROW_DECIDED:
                    break
            elif not await self._play(
                [(candidate.parent, spec) for spec in self._to_repeat(candidate, pairs, planned)]
            ):
                break
        if not (await self.check(candidate)).slots and candidate.origin != "prune":
            archive.disqualified[candidate] = "it changes no episode on a real case that its author had not read"

    def _unplayed(self, candidate: TrainingCandidate, pairs: TouchedPairs) -> list[Slot]:
        return [slot for slot in pairs.slots if slot not in self._archive.results[candidate]]

    def _unseen_cases(self, candidate: TrainingCandidate, pairs: TouchedPairs) -> list[EpisodeSpec]:
        """Cases that the parent has not played: as many as should hold the touched episodes that are still wanted."""
        assert candidate.parent is not None
        if not pairs.slots and pairs.checked >= _MOST_UNTOUCHED:
            return []
        node, parent = self._node, candidate.parent
        tasks = node.standings.ranking.differs_on(candidate.number, parent.number)
        cases = [
            spec
            for spec in node.race_cases
            if spec.task.id in tasks
            and spec.case.id not in pairs.read
            and not self._archive.has_had(parent.harness, Slot(spec.task.id, spec.case.id, 1))
        ]
        random.Random(self._seed()).shuffle(cases)
        return cases[: max(math.ceil((_WANTED_PAIRS - len(pairs.slots)) / pairs.share), node.budget.concurrency)]

    def _to_repeat(self, candidate: TrainingCandidate, pairs: TouchedPairs, planned: int) -> list[EpisodeSpec]:
        """What the parent plays for more pairs: new cases if many are touched, and else the touched ones again."""
        assert candidate.parent is not None
        size, harness = self.batch_size(planned), candidate.parent.harness
        if pairs.share * size >= 2 and (cases := self._unseen_cases(candidate, pairs)):
            return cases[:size]
        later = (slot._replace(trial=slot.trial + 1) for slot in sorted(pairs.slots, key=lambda slot: slot.trial))
        slots = [slot for slot in later if slot.trial <= MOST_TRIALS and not self._archive.has_had(harness, slot)]
        return [*map(self._node.spec_of, slots[:size])]

    async def _play(self, matches: Sequence[Match], *, paired: bool = False) -> int:
        """Play, and disqualify a candidate whose episodes all failed: each further one would be retried in vain."""
        episodes = await self._node.play_within_budget(matches, paired=paired) if matches else []
        for candidate in {each for each, _ in matches} - {self._archive.bare}:
            own = [each for each in self._archive.results[candidate].values() if each.candidate is candidate]
            reasons = [each.reason for each in episodes if each.harness == candidate.harness.id]
            if reasons and len(own) >= _LEAST_BATCH and all(each.is_failure for each in own):
                self._archive.disqualified[candidate] = f"its {counted(len(own), 'episode')} all failed: {reasons[0]}"
        return len(episodes)

    def _seed(self) -> int:
        return seed_for(self._node.project.seed, len(self._archive.scores))

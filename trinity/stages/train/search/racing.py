"""Playing candidates against each other, a few episodes at a time, until one is likely the better."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trinity.core.concurrency import together
from trinity.core.data import seed_for
from trinity.core.grouping import interleave
from trinity.core.model import Address
from trinity.ledger.records.episodes import Episode
from trinity.runtime.context import Context
from trinity.runtime.player import EpisodeSpec
from trinity.stages.train.archive import Archive, TrainingCandidate, World
from trinity.stages.train.legs import Leg
from trinity.stages.train.standings import Standings

#: In standard errors. Lenient, since later episodes keep testing every change, and can still undo it.
_AHEAD, _BEHIND = 0.5, -0.3
#: The lead over the incumbent that is worth confirming no further, and the one over any rival that ends the search.
_SAFE, _SETTLED = 1.5, 2.5
_LEAST_BATCH, _RIVALS = 4, 8
#: The shares of a node's episodes that worlds may take: on trial, while real cases show no loss, and once trusted.
_TRIAL_SHARE, _NEEDED_SHARE, _TRUSTED_SHARE, _LEAST_TRIAL = 0.04, 0.12, 0.5, 16


@dataclass
class Track:
    """Where one node's candidates play, during one leg."""

    context: Context
    archive: Archive
    standings: Standings
    leg: Leg
    node: str
    #: The archive's count of episodes at which this node's share of the budget ends.
    limit: int = 0
    #: That share, and what worlds have taken of it.
    budget: int = 0
    in_worlds: int = 0
    #: The leader wins every practice case, so only worlds can show what is left to mend.
    exhausted: bool = False
    #: The next proposal's part of what is left over even if each coming proposal plays every real case.
    surplus: int = 0

    @property
    def left(self) -> int:
        return max(self.limit - self.archive.episodes, 0)

    @property
    def open_worlds(self) -> list[World]:
        """The worlds that candidates race in."""
        opened = ("trusted", "on trial") if self.exhausted or self.surplus > 0 else ("trusted",)
        return [each for each in self.standings.agreement if self.standings.trust(each) in opened]

    @property
    def left_for_worlds(self) -> int:
        trusted = any(self.standings.trust(each) == "trusted" for each in self.standings.agreement)
        share = _TRUSTED_SHARE if trusted else _NEEDED_SHARE if self.exhausted else _TRIAL_SHARE
        return min(max(max(round(share * self.budget), _LEAST_TRIAL) - self.in_worlds, self.surplus, 0), self.left)

    async def play(self, matches: Sequence[tuple[TrainingCandidate, EpisodeSpec]]) -> list[Episode]:
        """Play as many of them as the budget allows. A case that a harness has played before is played anew."""
        matches, repeats = matches[: self.left], self.archive.repeats
        keys = [(candidate.harness.id, spec.task.id, spec.case.id) for candidate, spec in matches]
        with self.leg.step():
            episodes = await together(
                self.context.player.play(self._address(spec), candidate.harness, replace(spec, trial=repeats[key] + 1))
                for (candidate, spec), key in zip(matches, keys, strict=True)
            )
        repeats.update(keys)
        in_worlds = sum(spec.pool == "world" for _, spec in matches)
        self.in_worlds, self.surplus = self.in_worlds + in_worlds, self.surplus - in_worlds
        for (candidate, _), episode in zip(matches, episodes, strict=True):
            self.archive.enter(candidate, [episode])
            self.context.progress.advance()
        self.standings.update()
        return episodes

    async def race(
        self, candidate: TrainingCandidate, rival: TrainingCandidate, share: int, reserve: int, *, blind: bool
    ) -> None:
        """Race for about `share` episodes, and at most three times as many. `reserve` episodes are left unplayed."""
        end = self.archive.episodes + 3 * share
        while self.archive.episodes < end and self.left > reserve:
            if not await self._heat(candidate, rival, share // 4, blind=blind):
                return
            if not _BEHIND < self.standings.lead(candidate, rival).z < _AHEAD:
                return

    async def confirm(self, incumbent: TrainingCandidate, most: int) -> None:
        """Spend up to `most` episodes on whether the leader beats the incumbent, and then its closest rivals."""
        end, standings = self.archive.episodes + most, self.standings
        while self.left and self.archive.episodes < end:
            leader, *others = standings.ranked()
            if leader is not incumbent and standings.lead(leader, incumbent).z < _SAFE:
                others = [incumbent]
            leads = {each: standings.lead(leader, each) for each in others[:_RIVALS]}
            rival = min((each for each in leads if leads[each].error), key=lambda each: leads[each].z, default=None)
            if rival is None or leads[rival].z > _SETTLED:
                return
            fewer, more = sorted([leader, rival], key=standings.episodes)
            if not await self._heat(fewer, more, most // 16):
                return

    async def _heat(
        self, candidate: TrainingCandidate, rival: TrainingCandidate, size: int, *, blind: bool = False
    ) -> bool:
        """Play one batch, and return whether there was any case. The rival's results are reused if it has enough."""
        standings, seed = self.standings, seed_for(self.context.project.seed, self.archive.episodes)
        cases = standings.telling_cases(candidate, rival, size := max(size, _LEAST_BATCH), seed, blind=blind)
        drawn = (
            standings.telling_cases(candidate, rival, size, seed, blind=blind, world=each)
            for each in reversed(self.open_worlds)
        )
        cases += interleave(*drawn)[: min(size, self.left_for_worlds // 2)]
        has_fewer = standings.episodes(rival) < standings.episodes(candidate)
        matches = []
        for spec in cases:
            matches += [(candidate, spec), *[(rival, spec)] * (has_fewer or not standings.is_known(spec))]
        return bool(await self.play(matches))

    def _address(self, spec: EpisodeSpec) -> Address:
        address, world = (
            self.context.address.at(node=self.node),
            self.archive.world_of(spec.task.id, spec.pool, spec.case),
        )
        return address.at(built=world.number) if world else address

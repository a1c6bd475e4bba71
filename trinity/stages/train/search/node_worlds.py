"""One node's use of worlds: when the next is built, and what the leader loses in them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from trinity.harness.examples import SolvedCase
from trinity.harness.patches import changed_parts
from trinity.ledger.records.episodes import Episode, Node
from trinity.stages.train.archive import Archive, TrainingCandidate, World
from trinity.stages.train.search.racing import Track
from trinity.stages.train.standings import Standings
from trinity.stages.train.worlds.builder import WorldBuilder

#: A leader plays this many cases of a world at a time. Beyond a surplus, it plays only so many in a round.
_SURVEY, _MOST_SURVEYED = 6, 18
#: How many losses an author is shown of open worlds, and of one on trial beside real losses.
_LOSSES_WANTED, _LOSSES_ON_TRIAL = 16, 2
#: A world is built only with this many episodes left, and after the first only for every few proposals.
_LEAST_LEFT, PROPOSALS_A_WORLD = 24, 2
#: In standard errors: the lead over the last world's target at which a change counts as kept.
_KEPT = 0.6


@dataclass
class NodeWorlds:
    node: Node
    archive: Archive
    standings: Standings
    builder: WorldBuilder
    #: The leader that each of this node's worlds was aimed at.
    _targets: list[TrainingCandidate] = field(default_factory=list)
    #: How often each case has been put before an author.
    _shown: Counter[str] = field(default_factory=Counter)

    @property
    def worlds(self) -> list[World]:
        """Those that are still paid for, the newest first."""
        return [each for each in reversed(self.standings.agreement) if self.standings.trust(each) != "dropped"]

    def episodes(self) -> list[tuple[TrainingCandidate, Episode]]:
        worlds = self.worlds
        return [
            (candidate, each)
            for candidate, each in self.archive.readable
            if self.archive.world_of(each.task, each.pool, each.case) in worlds
        ]

    def examples(self) -> list[SolvedCase]:
        return [example for world in reversed(self.worlds) for example in world.examples]

    async def tend(
        self,
        track: Track,
        leader: TrainingCandidate,
        real: Sequence[Episode],
        *,
        reserve: int,
        proposals: int,
        stuck: bool,
    ) -> None:
        """Let the leader play in the worlds, and build the next one if it is due.

        `real` are the practice episodes, the lost ones first. `proposals` is how many the node makes in all.
        """
        is_due = await self._due(track, leader, real, proposals, stuck) is not None
        await self._survey(track, leader, reserve, saved=_SURVEY * (is_due and bool(self._targets)))
        if (
            track.left - reserve < _LEAST_LEFT
            or (task := await self._due(track, leader, real, proposals, stuck)) is None
        ):
            return
        self._targets.append(leader)
        own = [*self._latest(leader), *(each for each in real if each.harness == leader.harness.id)]
        # The Creator is told that this is how the agent plays now, so other candidates' losses would mislead it.
        evidence = sorted([each for each in own if each.task == task] or real, key=lambda each: each.value)
        before = self.archive.episodes
        with track.leg.step() as address:
            await self.builder.build(
                address.at(node=self.node.id),
                self.node,
                task,
                leader,
                evidence,
                track.left - reserve,
                track.left_for_worlds,
            )
        for _ in range(self.archive.episodes - before):
            track.context.progress.advance()
        self.standings.update()
        # A leader that searches examples is about to be succeeded by a copy that has the new ones.
        if leader.harness.examples is None:
            await self._survey(track, leader, reserve)

    def losses(self, track: Track, leader: TrainingCandidate, real_losses: int) -> list[Episode]:
        """The leader's losses to show after those on real cases, the unread ones first."""
        lost = [each for each in self._latest(leader) if each.value < 1]
        lost.sort(key=lambda each: self._shown[each.case.id])
        on_trial = min(real_losses, _LOSSES_ON_TRIAL) or _LOSSES_WANTED
        lost = lost[: _LOSSES_WANTED if track.open_worlds else on_trial]
        self._shown.update(each.case.id for each in lost)
        return lost

    async def _due(
        self, track: Track, leader: TrainingCandidate, real: Sequence[Episode], proposals: int, stuck: bool
    ) -> str | None:
        """The task that gets a world now, if any."""
        tasks = [*dict.fromkeys([*(each.task for each in real), *self.node.tasks])]
        short = [task for task in tasks if await self.builder.is_short(task)]
        if new := [task for task in short if not self.builder.tried(task)]:
            return new[0]
        if not self._targets and not (short and self.worlds):
            return tasks[0] if self.builder.is_wanted(stuck=stuck) else None
        aimed = self._targets[-1] if self._targets else self.archive.bare
        is_kept = bool(changed_parts(aimed.harness, leader.harness)) and self.standings.lead(leader, aimed).z >= _KEPT
        earning = [each.task for each in track.open_worlds if each.task in short]
        if not (is_kept and earning and track.left_for_worlds) or len(self._targets) > proposals // PROPOSALS_A_WORLD:
            return None
        return min(earning, key=self.builder.tried)

    async def _survey(self, track: Track, leader: TrainingCandidate, reserve: int, saved: int = 0) -> None:
        """Play a few cases of each world that the leader has not met, and more in an open one if losses are wanted.

        `saved` of the worlds' episodes are left for a world that is about to be built.
        """
        end = self.archive.episodes + max(_MOST_SURVEYED, track.surplus)
        for world in self.worlds:
            while (room := min(track.left_for_worlds - saved, track.left - reserve, _SURVEY)) > 0:
                played = {
                    each.case for each in self.archive.entries if each.candidate is leader and each.world is world
                }
                unread = sum(each.value < 1 and not self._shown[each.case.id] for each in self._latest(leader))
                wants_more = world in track.open_worlds and unread < _LOSSES_WANTED and self.archive.episodes < end
                cases = [spec for spec in world.cases if spec.case.id not in played]
                if not cases or (played and not wants_more):
                    break
                cases.sort(key=lambda spec: self._shown[spec.case.id])
                await track.play([(leader, spec) for spec in cases[:room]])

    def _latest(self, leader: TrainingCandidate) -> list[Episode]:
        """The leader's last episode on each case, the newest first."""
        return [*{each.case.id: each for candidate, each in self.episodes() if candidate is leader}.values()][::-1]

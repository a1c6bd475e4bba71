"""Practice in the search: find losses that no proposer has read yet, on real cases first and in worlds if needed."""

import random
from collections import Counter
from collections.abc import Iterable, Set

from trinity.core.data import interleave, seed_for
from trinity.core.text import counted
from trinity.harness.examples import ExampleBank
from trinity.ledger.records.episodes import Episode
from trinity.runtime.player import EpisodeSpec
from trinity.stages.evidence import failures
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.loop import Practice
from trinity.stages.train.proposers import LOSSES_SHOWN, WINS_SHOWN
from trinity.stages.train.screening import Screened
from trinity.stages.train.solved import generated_examples, solved_cases
from trinity.stages.train.state import NodeState
from trinity.stages.train.world_choice import task_due_a_world

#: The leader plays at least this many practice cases at a time, and at most this many batches in a round.
_BATCH, _MOST_BATCHES = 2, 6
#: Before the drafts it plays this share of the budget, up to this many cases.
_OPENING_SHARE, _MOST_OPENING = 0.1, 60
#: A loss that a narrow change of the leader already reaches is often noise, so it is shown this many times less often.
_SELDOM = 10
#: The leader plays this many cases of each world in a round, and a proposer is shown as many losses in worlds.
_WORLD_EPISODES = 16
#: What more examples are expected to gain. They seldom harm, and no race could afford to show how little they add.
_MORE_EXAMPLES = 0.01


def opening_episodes(budget: int) -> int:
    """How many practice cases the leader has played before the drafts are written."""
    return min(round(_OPENING_SHARE * budget), _MOST_OPENING)


class SearchPractice(Practice):
    def __init__(self, node: NodeState) -> None:
        super().__init__(node)
        #: How often each case has been put before a proposer.
        self._shown = Counter[str]()
        self._raced_examples: set[frozenset[str]] = set()

    async def play(self, leader: TrainingCandidate, *, stuck: bool) -> None:
        node = self.node
        await self._play_until_a_loss(leader)
        if task := await task_due_a_world(node, leader, stuck=stuck):
            await self._build_world(task, leader)
            if leader.harness.examples:  # It is about to be replaced by a copy that has the new world's examples.
                return
        await self._play_in_worlds(leader)

    async def for_drafts(self, leader: TrainingCandidate, count: int) -> list[list[Episode]]:
        """Each draft gets all of the leader's episodes, in another order, so that their authors start differently."""
        node = self.node
        wanted = opening_episodes(node.budget.episodes) - len(node.latest(leader, "practice"))
        await node.play_within_budget([(leader, spec) for spec in self._unplayed(leader)[: max(wanted, 0)]])
        if node.project.training.worlds_first:
            await self.play(leader, stuck=False)
        played = node.latest(leader, "practice", "world")
        if all(each.value >= 1 for each in played) or node.budget.spare <= 0:
            return []
        # A single task is not analysed, so this is where its imported logs are read.
        logged = [each for task in node.tasks for each in failures(node.training.exploration.logs_of(task.id))]

        def in_order(chance: random.Random) -> list[Episode]:
            mixed = interleave(*(chance.sample(episodes, len(episodes)) for episodes in (played, logged)))
            return sorted(mixed, key=lambda each: each.value >= 1)

        return [in_order(random.Random(seed_for(node.project.seed, each))) for each in range(count)]

    def to_show(self, leader: TrainingCandidate, *, stuck: bool) -> list[Episode]:
        """A few real losses, then losses in worlds, then a few wins. Each kind begins with the least read."""
        node, latest = self.node, self.node.latest(leader, "practice")
        reached = node.standings.reached_narrowly(leader)
        losses = self._least_shown((each for each in latest if each.value < 1), LOSSES_SHOWN, seldom=reached)
        wins = self._least_shown((each for each in latest if each.value >= 1), WINS_SHOWN if losses else 0)
        losses += self._least_shown((each for each in node.latest(leader, "world") if each.value < 1), _WORLD_EPISODES)
        if stuck and not losses and node.standings.has_lost(leader):
            # The leader still loses gate cases, which may resemble the practice cases that other candidates lost.
            earlier = {each.case.id: each for _, each in node.episodes("practice") if each.value < 1}
            losses = self._least_shown(earlier.values(), LOSSES_SHOWN)
        self._shown.update(each.case.id for each in losses)
        return losses + wins if node.budget.spare > 0 else []

    def examples(self) -> ExampleBank:
        return solved_cases(self.node)

    def with_new_examples(self, leader: TrainingCandidate) -> TrainingCandidate | None:
        generated, held = frozenset(each.case for each in generated_examples(self.node)), leader.harness.examples
        if held is None or generated <= {each.case for each in held.cases} or generated in self._raced_examples:
            return None
        self._raced_examples.add(generated)
        harness = leader.harness.model_copy(update={"examples": self.examples()})
        summary = f"search {counted(len(generated), 'model-written example')} besides the real ones"
        read, screened = (
            generated.difference(*(each.held_out for each in self.node.worlds)),
            Screened(reach=self.node.task_ids),
        )
        return self.node.add_candidate(
            leader, harness, "examples", summary, screened, read=read, expected=_MORE_EXAMPLES
        )

    async def _play_until_a_loss(self, leader: TrainingCandidate) -> None:
        """Play practice cases that the leader has not played, until it has a loss that no proposer has read."""
        node = self.node
        # An episode is cheap beside an expensive author, and a larger batch takes no longer.
        size = max(min(round(node.writing_cost() / 4), node.budget.concurrency), _BATCH)
        for _ in range(_MOST_BATCHES):
            unplayed = sorted(self._unplayed(leader), key=lambda spec: self._shown[spec.case.id])
            if self._unread_losses(node.latest(leader, "practice")) or not unplayed or node.budget.spare <= 0:
                return
            episodes = await node.play_within_budget([(leader, spec) for spec in unplayed[:size]])
            if any(each.value < 1 for each in episodes):
                return

    def _unplayed(self, leader: TrainingCandidate) -> list[EpisodeSpec]:
        played = {(each.task, each.case.id) for each in self.node.latest(leader, "practice")}
        return [spec for spec in self.node.practice_cases if (spec.task.id, spec.case.id) not in played]

    async def _play_in_worlds(self, leader: TrainingCandidate) -> None:
        """Play cases of each world that proposers may read, unless the leader still has losses there that none has."""
        node = self.node
        for world in node.worlds:
            latest = [
                each for each in node.latest(leader, "world") if node.archive.worlds_among({each.case.id}) == [world]
            ]
            skipped = world.held_out | {each.case.id for each in latest}
            if not self._unread_losses(latest):
                unplayed = [spec for spec in world.cases if spec.case.id not in skipped]
                await node.play_within_budget(
                    [(leader, spec) for spec in unplayed[: min(_WORLD_EPISODES, max(node.budget.spare, 0))]]
                )

    async def _build_world(self, task: str, leader: TrainingCandidate) -> None:
        node, real = self.node, self._real_losses_first()
        # The Creator is told that this is how the agent plays now, so other candidates' losses would mislead it.
        own = [*reversed(node.latest(leader, "world")), *(each for each in real if each.harness == leader.harness.id)]
        evidence = sorted([each for each in own if each.task == task] or real, key=lambda each: each.value)
        before = node.archive.paid
        await node.build_world(task, leader, evidence, node.budget.spare)
        node.show_progress(before)

    def _least_shown(self, episodes: Iterable[Episode], most: int, seldom: Set[str] = frozenset()) -> list[Episode]:
        """The episodes whose cases were shown least often. Among equals, the newest come first."""

        def turn(episode: Episode) -> int:
            return (self._shown[episode.case.id] + 1) * (_SELDOM if episode.case.id in seldom else 1)

        newest_first = [*episodes][::-1]
        return sorted(newest_first, key=turn)[:most]

    def _unread_losses(self, episodes: Iterable[Episode]) -> int:
        return sum(each.value < 1 and not self._shown[each.case.id] for each in episodes)

    def _real_losses_first(self) -> list[Episode]:
        return [each for each in self.node.losses_first() if each.pool == "practice"]

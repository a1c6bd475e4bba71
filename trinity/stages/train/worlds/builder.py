"""Worlds for a search. A node gets at most one, when real practice has no loss left to show or the project asks."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from trinity.harness.module import Harness
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.runtime.journal import Address
from trinity.stages.analyse.stage import Analysis
from trinity.stages.analyse.tree import Node
from trinity.stages.train.worlds.attempts import SCREENING_EPISODES, Attempt, NoWorld, WorldChecks, WorldRequest
from trinity.stages.train.worlds.creator import Creator
from trinity.stages.train.worlds.memory import CreatorMemory

_CHECKS = WorldChecks(shortcuts=True, review=True, validation=False)


@dataclass
class WorldBuilder:
    context: Context
    analysis: Analysis
    #: The cases of every gate and test pool.
    sealed: Set[str]
    #: By node.
    creators: dict[str, Creator] = field(default_factory=dict)
    memory: CreatorMemory = field(default_factory=CreatorMemory)

    @property
    def attempts(self) -> list[Attempt]:
        return [attempt for creator in self.creators.values() for attempt in creator.attempts]

    def is_due(self, node: Node, *, stuck: bool, episodes: int) -> bool:
        """`episodes` is what the node can still spend."""
        settings = self.context.project.training
        affordable = (
            settings.world_attempts and episodes > SCREENING_EPISODES * settings.world_attempts + settings.episodes
        )
        # A user's proposer would not expect the actor's author to be asked for anything.
        wanted = settings.worlds_first or (stuck and settings.proposer is None)
        return bool(affordable and wanted and node.id not in self.creators)

    async def practise(
        self, address: Address, node: Node, harness: Harness, practice: Sequence[Episode]
    ) -> tuple[list[Episode], int]:
        """Build a world for the task of the first practice episode, and play in it. Also returns the episodes spent."""
        context = self.context
        task = context.project.task(practice[0].task if practice else node.tasks[0])
        request = WorldRequest(
            node.id,
            self.analysis.capability_of(node),
            task,
            harness,
            [each for each in practice if each.task == task.id],
        )
        creator = self.creators[node.id] = Creator(context, address, request, self.memory, self.sealed, _CHECKS)
        try:
            world = await creator.build()
        except NoWorld as reason:
            await context.journal.record("no-world", address, {"task": task.id, "reason": str(reason)})
            played, outcome = [], f"it could not be used: {reason}"
        else:
            cases = world.cases[SCREENING_EPISODES:][: context.project.training.episodes]
            played, outcome = (
                await creator.play(address.at(phase="training"), world, cases, harness),
                "it was trained in",
            )
        self.memory += await creator.learnt(outcome)
        screened = sum(attempt.screening_wins is not None for attempt in creator.attempts)
        return [each for each in played if each.scored and each.steps], len(played) + SCREENING_EPISODES * screened

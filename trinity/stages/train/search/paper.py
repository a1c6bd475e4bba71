"""The published protocol: a new world in every turn, and a change that stays whatever its validation shows."""

from trinity.config.project import Project
from trinity.core.errors import TrinityError
from trinity.core.model import Address
from trinity.core.notices import NEW_FOLDER, PROJECT, THIS_RUN, Command
from trinity.ledger.records.training import GateResult, Proposal, Vetted
from trinity.stages.train.proposers.explorer import Explorer
from trinity.stages.train.search.node import NodeTrainer
from trinity.stages.train.worlds.request import SCREENING_EPISODES, CreatorMemory

MATCHES_PER_TASK = 5
_PUBLISHED = {"exploration": {"episodes": 5}, "training": {"iterations": 4, "episodes": 5, "world_attempts": 5}}


class Aborted(TrinityError):
    """As published, training ends where a world cannot be built."""


def departures(project: Project) -> str | None:
    """Name the settings that are not at their published values."""
    changed = [
        f"{table}.{name} is {own}, not {value}"
        for table, numbers in _PUBLISHED.items()
        for name, value in numbers.items()
        if (own := getattr(getattr(project, table), name)) != value
    ]
    return f"Not as published: {'; '.join(changed)}." if changed else None


class PaperTrainer(NodeTrainer):
    async def _inherit(self, address: Address, proposal: Proposal) -> None:
        new = self._with(proposal.module)
        result = await self._shared.gate.compare(address, self._tasks, self.harness, new, MATCHES_PER_TASK)
        await self._apply(address, proposal, self._tasks, result)

    async def _learn(self, address: Address, memory: CreatorMemory) -> CreatorMemory:
        task = min(self._tasks, key=lambda each: self._turns[each.id])
        self._turns[task.id] += 1
        played = await self._practise_in_world(address, task, memory)
        if played.world is None:
            raise Aborted(
                f'No world could be built for {task.id} at {self.node.id}: {played.problem}.\nWith protocol = "paper" '
                "training ends there. Test what was kept so far with ",
                Command("run", finish=True),
                ", or train with another protocol: ",
                Command("train", PROJECT, source=THIS_RUN, out=NEW_FOLDER),
                ".",
            )
        training = sorted((each for each in played.episodes if each.steps), key=lambda episode: episode.value)
        explorer = Explorer(self._context, self._brief(task, training, await self._starters(task, training)), _unvetted)
        if training and (vetted := await explorer.propose(address, self._shared.parts.proposers)):
            cases = played.world.cases[SCREENING_EPISODES + self._context.project.training.episodes :]
            new = self._with(vetted.proposal.module)
            validation = await played.creator.play(address.at(phase="validation"), played.world, cases, new)
            result = GateResult(kept=True, validation=(sum(episode.won for episode in validation), len(validation)))
            await self._apply(address.at(step="gate"), vetted.proposal, self._tasks, result)
            return await played.creator.learnt(f"a change was made, which {result.counts}")
        return await played.learnt(None)


async def _unvetted(_: Address, proposal: Proposal) -> Vetted:
    return Vetted(proposal=proposal)

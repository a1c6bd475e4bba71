"""The Explorer makes one change: it picks a starter or writes a module, and tries again when a check rejects it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from trinity.core.data import Record
from trinity.core.text import clip
from trinity.harness.module import Module
from trinity.harness.runner import failed_example
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.runtime.journal import Address
from trinity.stages.train.modules.picker import pick
from trinity.stages.train.modules.proposals import Brief, Proposal, Rejection
from trinity.stages.train.modules.shortlist import Option
from trinity.stages.train.modules.writer import write

_REASON_CHARS = 1000


class Vetted(Record):
    """A proposed module, and what the checks before the gate made of it."""

    proposal: Proposal
    problem: str | None = None
    #: Practice and world episodes that were played with it.
    episodes: tuple[Episode, ...] = ()


#: A protocol's own checks of a module that has passed its examples.
Vet = Callable[[Address, Proposal], Awaitable[Vetted]]


@dataclass(frozen=True)
class Explorer:
    context: Context
    brief: Brief
    vet: Vet

    async def propose(self, address: Address, starters: Sequence[Option]) -> Vetted | None:
        """None when no attempt gave a change that is worth judging."""
        if picked := await self.pick(address.at(step="propose"), starters):
            return picked
        if not self.context.project.author_codes:
            return None
        for attempt in range(1, self.context.project.training.module_attempts + 1):
            here = address.at(module=attempt)
            if (proposal := await write(self.context, here, self.brief)) is None:
                return None
            if vetted := await self._passing(here, partial(self._check, here, proposal)):
                return vetted
        return None

    async def pick(self, address: Address, starters: Sequence[Option]) -> Vetted | None:
        proposal = await pick(self.context, address, self.brief, starters) if starters else None
        return await self._passing(address, partial(self.vet, address, proposal)) if proposal else None

    async def _passing(self, address: Address, check: Callable[[], Awaitable[Vetted]]) -> Vetted | None:
        vetted = await self.context.journal.once("proposal", address, Vetted, check)
        if vetted.problem is None:
            return vetted
        module = vetted.proposal.module
        self.brief.rejections.append(Rejection(module, vetted.problem, vetted.episodes, self.brief.tasks[0].id))
        self.context.progress.say(f"{self.brief.node}: {module.id} is rejected: {vetted.problem[:200]}")
        return None

    async def _check(self, address: Address, proposal: Proposal) -> Vetted:
        if problem := await self._problem(proposal.module):
            return Vetted(proposal=proposal, problem=clip(problem, _REASON_CHARS))
        return await self.vet(address, proposal)

    async def _problem(self, module: Module) -> str | None:
        if any(_doing(module) == _doing(each) for each in self.brief.harness.modules):
            return "it changes nothing: the harness already has this very module"
        if module.source:
            if problem := await failed_example(module, self.context.sandbox, self.context.journal.artifacts.get):
                return f"it fails its examples: {problem}"
            if not any(example.output for example in module.examples):
                return "none of its examples has an output"
        return None


def _doing(module: Module) -> object:
    """Its behaviour, whatever it is called."""
    return Module.model_validate(module.model_dump() | {"id": ""}).behaviour

"""The Explorer makes one change: it takes its proposers' attempts in turn, until one passes the checks."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from trinity.core.model import Address
from trinity.core.text import clip
from trinity.harness.module import Module
from trinity.harness.runner import failed_example
from trinity.ledger.records.training import Proposal, Vetted
from trinity.runtime.context import Context
from trinity.stages.privacy import disclosed, texts_of
from trinity.stages.train.proposers.proposals import Brief, Proposer, Rejection

_REASON_CHARS = 1000


#: A protocol's own checks of a module that has passed its examples.
Vet = Callable[[Address, Proposal], Awaitable[Vetted]]


@dataclass(frozen=True)
class Explorer:
    context: Context
    brief: Brief
    vet: Vet

    async def propose(self, address: Address, proposers: Sequence[Proposer]) -> Vetted | None:
        """Return the first proposal that passes the checks, or None if none does."""
        for proposer in proposers:
            async for here, proposal in proposer(self.context, address, self.brief):
                if vetted := await self._passing(here, proposal):
                    return vetted
        return None

    async def _passing(self, address: Address, proposal: Proposal) -> Vetted | None:
        vetted = await self.context.journal.once("proposal", address, Vetted, partial(self._check, address, proposal))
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
        if any(_behaviour(module) == _behaviour(each) for each in self.brief.harness.modules):
            return "it changes nothing: the harness already has this very module"
        private = {task.id for task in self.brief.tasks if task.is_private}
        if problem := disclosed(texts_of(module), [], [each for each in self.brief.episodes if each.task in private]):
            return problem
        if module.source:
            if problem := await failed_example(module, self.context.sandbox, self.context.journal.artifacts.get):
                return f"it fails its examples: {problem}"
            if not any(example.output for example in module.examples):
                return "none of its examples has an output"
        return None


def _behaviour(module: Module) -> object:
    """Return the module's behaviour, ignoring its id."""
    return module.model_copy(update={"id": ""}).behaviour

"""Which starter modules have something to say about a set of failures? This takes the sandbox and no model."""

import itertools
from collections.abc import Sequence, Set

from trinity.core.data import JsonObject, Record, compact
from trinity.core.driver import Observation
from trinity.core.sandbox import Sandbox
from trinity.harness.catalogue import Starter, starters
from trinity.harness.module import Harness, Module
from trinity.harness.runner import ModuleFault, running
from trinity.runtime.episode import Episode

#: What a module would have said at each step of an episode; "" for nothing.
Remarks = tuple[str, ...]


class Option(Record):
    name: str
    module: Module
    #: The share of the failed steps at which it speaks.
    reach: float
    #: One thing that it says there.
    sample: str


class Rehearsal:
    """Runs a module over recorded episodes, as if it had been there."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._known: dict[tuple[str, str], Remarks] = {}

    async def remarks(self, module: Module | None, episodes: Sequence[Episode]) -> Remarks:
        if module is None:
            return tuple("" for episode in episodes for _ in episode.steps)
        for episode in episodes:
            if (module.behaviour, episode.address) not in self._known:
                self._known[module.behaviour, episode.address] = await self._rehearse(module, episode)
        return tuple(text for episode in episodes for text in self._known[module.behaviour, episode.address])

    async def matters(self, module: Module, harness: Harness, episodes: Sequence[Episode]) -> bool:
        """Would putting `module` in `harness` have changed anything that the actor read in these episodes?"""
        before = await self.remarks(harness.find(module.id), episodes)
        return bool(module.prompt) or before != await self.remarks(module, episodes)

    async def _rehearse(self, module: Module, episode: Episode) -> Remarks:
        said = []
        schema: JsonObject = {}
        async with running(Harness(modules=(module,)), self._sandbox) as runner:
            for step in episode.steps:
                schema = schema if step.action_schema is None else step.action_schema
                # Images are left out, so their hashes stand in: two pictures must not look like one situation.
                data = [step.observation.data, *step.observation.images] if step.observation.images else None
                observation = Observation(text=step.observation.text, data=data or step.observation.data)
                try:
                    notes = await runner.advise(observation, schema) + await runner.veto(step.decision.action)
                except ModuleFault:
                    return ("",) * len(episode.steps)
                runner.took(step.decision.action)
                said.append(" ".join(note.text for note in notes))
        return tuple(said)


async def shortlist(rehearsal: Rehearsal, harness: Harness, lost: Sequence[Episode], barred: Set[str]) -> list[Option]:
    """Starters, or other settings of installed ones, that would have said something new. The widest reach first."""
    options = []
    for starter in starters():
        if starter.module.id in barred:
            continue
        heard = {await rehearsal.remarks(harness.find(starter.module.id), lost)}
        for name, module in _variants(starter):
            remarks = await rehearsal.remarks(module, lost)
            if remarks not in heard and (said := [text for text in remarks if text]):
                heard.add(remarks)
                options.append(Option(name=name, module=module, reach=len(said) / len(remarks), sample=said[0]))
    return sorted(options, key=lambda option: -option.reach)


def _variants(starter: Starter) -> list[tuple[str, Module]]:
    module, found = starter.module, []
    for values in itertools.product(*starter.choices.values()):
        parameters = dict(zip(starter.choices, values, strict=True))
        own = ", ".join(
            f"{key}={compact(value)}" for key, value in parameters.items() if value != module.parameters[key]
        )
        # Built anew, not copied: a copy would keep the cached hash.
        variant = Module.model_validate(module.model_dump() | {"parameters": parameters})
        found.append((f"{module.id}({own})" if own else module.id, variant))
    return found

"""The screen checks a new harness without a model: is it new, does it quote cases, does it run, does it do anything?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trinity.core.data import JsonObject
from trinity.core.tools import descriptions_in
from trinity.harness.module import SYSTEM_PROMPT, Harness, Module, changed_parts, parts_of, text_of_part
from trinity.ledger.records.episodes import Episode
from trinity.ledger.records.training import NO_EXAMPLES
from trinity.runtime.dry_run import DryRun
from trinity.stages.privacy import disclosed, memorised, texts_of
from trinity.stages.train.archive import TrainingCandidate

#: A module is run twice over this many episodes to find faults, and once over this many of each task to find its reach.
_FAULT_EPISODES, _REACH_EPISODES = 12, 60


class Screened(NamedTuple):
    #: Why the harness is rejected.
    problem: str | None = None
    #: The tasks that the change affects.
    reach: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Screen:
    dry_run: DryRun
    #: By task: the agent's own system prompt.
    prompts: Mapping[str, str]
    #: Practice and world episodes, the lost ones first.
    episodes: Sequence[Episode]
    #: The candidates that a new harness has to differ from.
    known: Sequence[TrainingCandidate]
    #: Whether the cases of any of these tasks have to stay out of the harness.
    private: bool = False
    #: If false, a harness only has to be new, well formed and free of private text.
    uses_episodes: bool = True

    async def __call__(self, old: Harness, new: Harness) -> Screened:
        before, after, changed = parts_of(old), parts_of(new), changed_parts(old, new)
        had = [*self.prompts.values(), *map(text_of_part, before.values())]
        if problem := self._malformed(new, changed) or self._leak(new, changed, had):
            return Screened(problem)
        if not self.uses_episodes:
            return Screened(reach=frozenset(self.prompts))
        if problem := memorised([text_of_part(after.get(name)) for name in changed], had, self.episodes):
            return Screened(problem)
        for module in (each for name in changed if (each := new.find(name)) and each.source):
            if fault := await self.dry_run.fault(module, self.episodes[:_FAULT_EPISODES]):
                return Screened(fault)
        reach = [
            task
            for task in self.prompts
            if any([await self._affects(task, before.get(name), after.get(name)) for name in changed])
        ]
        return Screened(None if reach else "it changes nothing in any practice episode", frozenset(reach))

    def _malformed(self, new: Harness, changed: Sequence[str]) -> str | None:
        if same := [each for each in self.known if each.harness.id == new.id]:
            return f"it is the same as candidate {same[0].number}"
        if SYSTEM_PROMPT in changed and new.system_prompt is not None and len({*self.prompts.values()}) > 1:
            return "these tasks have different system prompts, which one text cannot replace; add a prompt module"
        schemas = schemas_in([each.at_site(self.dry_run.site) for each in self.episodes])
        described = {name for schema in schemas for name in descriptions_in(schema)}
        if unknown := [name for name in new.tool_descriptions if f"tool {name}" in changed and name not in described]:
            return f"there is no tool or argument {unknown[0]!r}; there are: {', '.join(sorted(described)) or 'none'}"
        if self.dry_run.site != 1 and new.searches_examples:
            return "the solved examples are those of site 1, so no module of another site may read them"
        if unfit := [each.id for each in new.modules if (each.when == "never") == bool(each.source.strip())]:
            return f'{unfit[0]}: the hook "prompt" takes no source, and every other hook needs one'
        return None

    def _leak(self, new: Harness, changed: Sequence[str], had: Sequence[str]) -> str | None:
        if not self.private:
            return None
        if new.searches_examples:
            return NO_EXAMPLES
        parts = [part for name, part in parts_of(new).items() if name in changed]
        texts = [text for part in parts for text in (texts_of(part) if isinstance(part, Module) else [part])]
        return disclosed(texts, had, self.episodes)

    async def _affects(self, task: str, old: str | Module | None, new: str | Module | None) -> bool:
        episodes = [each for each in self.episodes if each.task == task][:_REACH_EPISODES]
        if isinstance(old, str) or isinstance(new, str) or not episodes:
            return True
        if any(each.always_shows or each.asks for each in (old, new) if each):
            return True
        # Only notes are compared, and the note of a trim does not show all that it changed.
        before, after = await self.dry_run.remarks(old, episodes), await self.dry_run.remarks(new, episodes)
        return before != after or (new is not None and new.when == "context" and any(after))


def schemas_in(episodes: Sequence[Episode]) -> list[JsonObject]:
    return [step.action_schema for episode in episodes for step in episode.steps if step.action_schema is not None]

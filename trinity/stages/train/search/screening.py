"""The checks of a proposed harness that need no model: is it new, does it run, has it memorised cases?"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trinity.core.data import JsonObject
from trinity.core.tools import descriptions_in
from trinity.evaluation.dry_run import DryRun
from trinity.harness.module import Harness, Module
from trinity.runtime.episode import Episode
from trinity.stages.train.search.archive import SearchCandidate
from trinity.stages.train.search.patches import SYSTEM_PROMPT, changed_parts, parts_of, text_of_part

#: A few cases may be quoted as examples. A phrase of this many words that only one case has identifies it.
_MOST_QUOTED, _PHRASE_WORDS, _LEAST_WORDS = 3, 6, 3
_FAULT_EPISODES, _REACH_EPISODES = 12, 60


class Screened(NamedTuple):
    problem: str | None = None
    #: The tasks that the change affects.
    reach: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Screen:
    dry_run: DryRun
    #: By task: the agent's own system prompt.
    prompts: Mapping[str, str]
    #: Practice episodes, the lost ones first.
    episodes: Sequence[Episode]
    known: Sequence[SearchCandidate]

    async def __call__(self, old: Harness, new: Harness) -> Screened:
        before, after, changed = parts_of(old), parts_of(new), changed_parts(old, new)
        added = [text_of_part(after.get(name)) for name in changed]
        had = [*self.prompts.values(), *map(text_of_part, before.values())]
        if problem := self._misfit(new, changed) or _memorised(added, had, self.episodes):
            return Screened(problem)
        for module in (part for name in changed if isinstance(part := after.get(name), Module) and part.source):
            if fault := await self.dry_run.fault(module, self.episodes[:_FAULT_EPISODES]):
                return Screened(fault)
        reach = [
            task
            for task in self.prompts
            if any([await self._affects(task, before.get(name), after.get(name)) for name in changed])
        ]
        return Screened(None if reach else "it changes nothing in any practice episode", frozenset(reach))

    def _misfit(self, new: Harness, changed: Sequence[str]) -> str | None:
        if same := [each for each in self.known if each.harness.id == new.id]:
            return f"it is the same as candidate {same[0].number}"
        if SYSTEM_PROMPT in changed and new.system_prompt is not None and len({*self.prompts.values()}) > 1:
            return "these tasks have different system prompts, which one text cannot replace; add a prompt module"
        described = {name for schema in schemas_in(self.episodes) for name in descriptions_in(schema)}
        if unknown := [name for name in new.tool_descriptions if f"tool {name}" in changed and name not in described]:
            return f"there is no tool or argument {unknown[0]!r}; there are: {', '.join(sorted(described)) or 'none'}"
        if unfit := [each.id for each in new.modules if (each.hook == "prompt") == bool(each.source.strip())]:
            return f'{unfit[0]}: the hook "prompt" takes no source, and every other hook needs one'
        return None

    async def _affects(self, task: str, old: str | Module | None, new: str | Module | None) -> bool:
        episodes = [each for each in self.episodes if each.task == task][:_REACH_EPISODES]
        if isinstance(old, str) or isinstance(new, str) or not episodes:
            return True
        if any(each.always_shows or each.asks for each in (old, new) if each):
            return True
        # Notes are compared, and an edit's note does not hold all that it changed.
        before, after = await self.dry_run.remarks(old, episodes), await self.dry_run.remarks(new, episodes)
        return before != after or (new is not None and new.hook == "trim" and any(after))


def schemas_in(episodes: Sequence[Episode]) -> list[JsonObject]:
    return [step.action_schema for episode in episodes for step in episode.steps if step.action_schema is not None]


def _memorised(added: Sequence[str], had: Sequence[str], episodes: Sequence[Episode]) -> str | None:
    new, old = (f" {' '.join(_words(' '.join(texts)))} " for texts in (added, had))
    if len(new.split()) < _LEAST_WORDS:
        return None
    phrases = {each.case.id: _phrases(each.steps[0].observation.text) for each in episodes if each.steps}
    spread = Counter(phrase for own in phrases.values() for phrase in own)
    quoted = sum(any(spread[each] == 1 and each in new and each not in old for each in own) for own in phrases.values())
    if quoted <= _MOST_QUOTED:
        return None
    return f"it quotes {quoted} practice cases, which no other case will match; state the rule, or search `examples`"


def _phrases(text: str) -> set[str]:
    """The runs of words in each line of a text. A short line is one."""
    lines = [words for line in text.splitlines() if len(words := _words(line)) >= _LEAST_WORDS]
    starts = ((words, at) for words in lines for at in range(max(len(words) - _PHRASE_WORDS, 0) + 1))
    return {f" {' '.join(words[at : at + _PHRASE_WORDS])} " for words, at in starts}


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())

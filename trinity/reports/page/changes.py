"""What was delivered, as a diff of each part against the agent as it was, with the reasons why it was written."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from trinity.core.data import compact
from trinity.core.tools import descriptions_in
from trinity.harness.agent import DEFAULT_SYSTEM_PROMPT
from trinity.harness.module import BARE, SKILL, Harness, Module
from trinity.harness.patches import SYSTEM_PROMPT, TOOL, changed_parts, parts_of, text_of_part
from trinity.ledger.reader import reading
from trinity.ledger.records.episodes import Episode, Quote, own_prompt_of
from trinity.ledger.records.training import CandidateReport
from trinity.reports.verified import VerifiedRun

_CONTEXT_LINES = 3
#: Lines that share less than this are shown as wholly replaced.
_ALIKE = 0.5


class DiffLine(NamedTuple):
    kind: Literal["same", "removed", "added", "gap"]
    #: Each with whether it is marked.
    pieces: list[tuple[str, bool]]


def written(part: str | Module | None) -> str:
    """A part of a harness as the text that is compared."""
    parameters = f"parameters: {compact(part.parameters)}\n" if isinstance(part, Module) and part.parameters else ""
    return parameters + text_of_part(part)


def diff_of(before: str, after: str) -> list[DiffLine]:
    old, new, lines = before.splitlines(), after.splitlines(), list[DiffLine]()
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES) if old != new else ():
        lines += [DiffLine("gap", [])] * (group[0][1] > 0)
        for tag, start, end, new_start, new_end in group:
            if tag == "equal":
                lines += [DiffLine("same", [(line, False)]) for line in old[start:end]]
            else:
                lines += _replaced(old[start:end], new[new_start:new_end])
    return lines


def _replaced(old: list[str], new: list[str]) -> Iterator[DiffLine]:
    removed, added = ([[(line, False)] for line in lines] for lines in (old, new))
    for place, pair in enumerate(zip(old, new, strict=False)):
        was, now = (re.findall(r"\w+|\W", line) for line in pair)
        if (matcher := SequenceMatcher(None, was, now)).ratio() >= _ALIKE:
            edits = matcher.get_opcodes()
            removed[place] = [("".join(was[start:end]), tag != "equal") for tag, start, end, _, _ in edits]
            added[place] = [("".join(now[start:end]), tag != "equal") for tag, _, _, start, end in edits]
    yield from (DiffLine("removed", pieces) for pieces in removed)
    yield from (DiffLine("added", pieces) for pieces in added)


#: How many of a task's bare episodes are read to learn its prompt and tools.
_SAMPLE = 20


@dataclass
class ChangedPart:
    #: "system prompt", "tool NAME" or a module's id.
    name: str
    module: Module | None
    text: str
    diff: list[DiffLine]
    node: str
    #: The candidates of a search that wrote it, the first first.
    authors: list[CandidateReport]
    #: Under a gate, the steps that its author cited.
    evidence: tuple[Quote, ...]
    #: The solved cases that it searches.
    examples: int
    tasks: list[str] = field(default_factory=list)


def own_parts_of(source: VerifiedRun, candidates: Mapping[int, CandidateReport]) -> dict[str, dict[str, str]]:
    """For each task, the agent's own prompt and tool descriptions, named as a harness's parts are.

    They are read from its episodes, and so only if some harness rewords them.
    """
    harnesses = [*(each.harness for each in candidates.values()), *(harness for *_, harness in delivered(source))]
    if source.project is None or not any(each.rewords for each in harnesses):
        return {}
    played: dict[str, list[Episode]] = {}
    for folder in [*source.folders("explore"), *([source.test.folder] if source.test else [])]:
        with reading(folder) as ledger:
            for each in ledger.payloads("episode"):
                if each["harness"] == BARE and len(own := played.setdefault(each["task"], [])) < _SAMPLE:
                    own.append(Episode.model_validate(each))
    found = {}
    for task in source.project.tasks:
        prompt = own_prompt_of(source.project, task, episodes := played.get(task.id, []))
        schemas = (step.action_schema for each in episodes for step in each.steps if step.action_schema)
        tools = {TOOL + name: text for schema in schemas for name, text in descriptions_in(schema).items()}
        found[task.id] = {SYSTEM_PROMPT: DEFAULT_SYSTEM_PROMPT if prompt is None else prompt} | tools
    return found


def changes_of(
    source: VerifiedRun, own: Mapping[str, Mapping[str, str]], candidates: Mapping[int, CandidateReport]
) -> list[ChangedPart]:
    """A part that several tasks get alike is listed once."""
    found: dict[tuple[str, str, str], ChangedPart] = {}
    gates = source.training.changes if source.training else ()
    for task, benchmark, harness in delivered(source):
        for name, part in parts_of(harness).items():
            module = part if isinstance(part, Module) else None
            before = "" if module else own.get(benchmark, {}).get(name, "")
            before = harness.own_prompt if name == SYSTEM_PROMPT and harness.own_prompt is not None else before
            if (key := (name, before, text := written(part))) not in found:
                authors = _authors(name, harness, candidates)
                found[key] = ChangedPart(
                    name=name,
                    module=module,
                    text=text,
                    diff=diff_of(before, text),
                    node=module.node if module else authors[-1].node if authors else "",
                    authors=authors,
                    evidence=next((each.evidence for each in gates if each.kept and each.module == name), ()),
                    examples=len(harness.examples.cases)
                    if module and harness.examples and module.reads_examples
                    else 0,
                )
            found[key].tasks.append(task)
    return sorted(found.values(), key=lambda each: (each.module is not None, each.name == SKILL))


def delivered(source: VerifiedRun) -> Iterator[tuple[str, str, Harness]]:
    """Each task, the project's task behind it, and its harness: as tested, or until then as trained."""
    if source.test and source.routing:
        known = {name: each.harness for each in source.routing.candidates for name in (each.name, each.harness.id)}
        for task in source.results.tasks:
            harness = known.get(task.harness_id or task.harness, Harness())
            yield task.task, task.benchmark or task.task, harness.with_skill(task.skill)
    elif source.training and source.analysis:
        for node in source.analysis.nodes:
            yield from ((task, task, source.training.harnesses.get(node.id, Harness())) for task in node.ending)


def _authors(name: str, harness: Harness, candidates: Mapping[int, CandidateReport]) -> list[CandidateReport]:
    def changes_it(candidate: CandidateReport) -> bool:
        parent = candidates[candidate.parent].harness if candidate.parent else Harness()
        return name in changed_parts(parent, candidate.harness)

    def proposer(candidate: CandidateReport) -> CandidateReport:
        """A merge or an inheritance only carries what an earlier proposal wrote."""
        text = written(parts_of(candidate.harness).get(name))
        earlier = (each for each in candidates.values() if each.origin == "proposal" and changes_it(each))
        return next((each for each in earlier if written(parts_of(each.harness).get(name)) == text), candidate)

    unskilled = harness.without_skill()
    candidate, line = next((each for each in candidates.values() if each.harness_id == unskilled.id), None), []
    while candidate:
        line += [candidate if candidate.origin == "proposal" else proposer(candidate)] if changes_it(candidate) else []
        candidate = candidates.get(candidate.parent)
    return line[::-1]

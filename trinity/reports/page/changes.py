"""Changes to the harness as diffs: each one that training tried, and each part that it delivered."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from trinity.core.data import compact
from trinity.core.text import counted
from trinity.core.tools import descriptions_in
from trinity.harness.agent import DEFAULT_SYSTEM_PROMPT
from trinity.harness.module import (
    BARE,
    SKILL,
    SYSTEM_PROMPT,
    TOOL,
    Harness,
    Module,
    changed_parts,
    name_at,
    parts_of,
    site_in,
)
from trinity.ledger.reader import reading
from trinity.ledger.records.episodes import Episode, Quote, own_prompt_of
from trinity.ledger.records.training import CandidateReport, Change, ScreenedProposal
from trinity.reports.training import SearchFigures
from trinity.reports.verified import VerifiedRun
from trinity.reports.words import points

_CONTEXT_LINES = 3
#: Lines that share less than this are shown as wholly replaced.
_ALIKE = 0.5
#: How many of a task's bare episodes are read to learn its prompt and tools.
_SAMPLE = 20
_ORIGINS = {
    "proposal": "Proposed from",
    "inherit": "Inherited in place of",
    "merge": "Merged into",
    "prune": "Pruned from",
    "examples": "More examples for",
}

Candidates = Mapping[int, CandidateReport]
#: For each task, the agent's own prompt and tool descriptions, named as a harness's parts are.
OwnParts = Mapping[str, Mapping[str, str]]


class DiffLine(NamedTuple):
    """A line of a diff, in which the words that changed are marked."""

    kind: Literal["same", "removed", "added", "gap"]
    #: Each piece of text, with whether it is marked.
    pieces: list[tuple[str, bool]]
    #: Its number in the new text, if it is there.
    number: int | None = None


def _text_of(part: str | Module | None) -> str:
    """A part of a harness as the text that is compared. Code comes first, so that its lines keep their numbers."""
    if not isinstance(part, Module):
        return part or ""
    parameters = f"parameters: {compact(part.parameters)}" if part.parameters else ""
    return "\n".join(filter(None, [part.source.rstrip(), part.prompt, parameters]))


def _diff(before: str, after: str) -> list[DiffLine]:
    old, new, lines = before.splitlines(), after.splitlines(), list[DiffLine]()
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES) if old != new else ():
        lines += [DiffLine("gap", [])] * (group[0][1] > 0)
        for tag, start, end, new_start, new_end in group:
            if tag == "equal":
                lines += [DiffLine("same", [(new[at], False)], at + 1) for at in range(new_start, new_end)]
            else:
                lines += _replaced(old[start:end], new[new_start:new_end], new_start + 1)
    return lines


def _replaced(old: list[str], new: list[str], first: int) -> Iterator[DiffLine]:
    removed, added = ([[(line, False)] for line in lines] for lines in (old, new))
    for place, pair in enumerate(zip(old, new, strict=False)):
        was, now = (re.findall(r"\w+|\W", line) for line in pair)
        if (matcher := SequenceMatcher(None, was, now)).ratio() >= _ALIKE:
            edits = matcher.get_opcodes()
            removed[place] = [("".join(was[start:end]), tag != "equal") for tag, start, end, _, _ in edits]
            added[place] = [("".join(now[start:end]), tag != "equal") for tag, _, _, start, end in edits]
    yield from (DiffLine("removed", pieces) for pieces in removed)
    yield from (DiffLine("added", pieces, number) for number, pieces in enumerate(added, first))


@dataclass
class TriedChange:
    """A change that training tried: a candidate of a search, or a module on its way to a gate."""

    number: int
    node: str
    summary: str
    #: "delivered", "built on", "kept", "dropped" or "rejected", or "tried" while that is still open.
    fate: str
    outcome: str
    #: By the name of each part that it changes.
    diffs: dict[str, list[DiffLine]]
    #: For a candidate: how it was made from which other, as in "Merged into" 3.
    origin: tuple[str, int] | None = None
    #: For a module: its id, and the steps that its author cited.
    module: str | None = None
    evidence: tuple[Quote, ...] = ()
    #: For a harness or a module that the node did not write: the node that it was offered from.
    offered_by: str | None = None


@dataclass
class DeliveredPart:
    #: "system prompt", "tool NAME" or a module's id.
    name: str
    module: Module | None
    text: str
    diff: list[DiffLine]
    node: str
    #: The changes that made it, the earliest first.
    made_by: list[TriedChange]
    #: The number of solved cases that it searches.
    examples: int
    tasks: list[str] = field(default_factory=list)

    @property
    def site_and_name(self) -> tuple[int, str]:
        return site_in(self.name)


def tried_changes(
    run: VerifiedRun, search: SearchFigures | None, candidates: Candidates, own: OwnParts
) -> list[TriedChange]:
    return [*_tried_candidates(run, search, candidates, own)] if search else _tried_modules(run)


def _tried_candidates(
    run: VerifiedRun, search: SearchFigures, candidates: Candidates, own: OwnParts
) -> Iterator[TriedChange]:
    first_task = {node.id: node.tasks[0] for node in run.analysis.nodes if node.tasks} if run.analysis else {}
    fates = {each.number: "rejected" for each in candidates.values() if each.problem}
    fates |= dict.fromkeys(search.lineage, "built on") | {each.candidate: "delivered" for each in search.deliveries}
    gains = {each.number: each.gain for each in search.candidates}
    for each in candidates.values():
        old = candidates[each.parent].harness if each.parent else Harness()
        texts = {**own.get(first_task[each.node], {}), **_own_prompts(old), **_own_prompts(each.harness)}
        before, after = (texts | parts_of(one) for one in (old, each.harness))
        changed = changed_parts(old, each.harness)
        diffs = {name: _diff(_text_of(before.get(name)), _text_of(after.get(name))) for name in changed}
        outcome = f"It was rejected before it played: {each.problem}"
        if each.lead is not None and each.error is not None:
            rival = f"candidate {each.rival}" if each.rival else "the bare agent"
            lead = f"{points(each.lead)} points against {rival}, give or take {round(100 * each.error)}"
            outcome = f"After {counted(each.episodes, 'episode')} it stood at {lead}."
        if (gain := gains.get(each.number)) is not None:
            outcome += f" When the search ended, its estimate was {points(gain)} over the bare agent."
        fate = fates.get(each.number, "dropped" if search.deliveries else "tried")
        origin = _ORIGINS[each.origin], each.parent
        source = (each.learnt_at or _parent_of(each.node)) if each.origin == "inherit" else None
        yield TriedChange(each.number, each.node, each.summary, fate, outcome, diffs, origin, offered_by=source)


def _parent_of(node: str) -> str:
    return node.rpartition(">")[0]


def _tried_modules(run: VerifiedRun) -> list[TriedChange]:
    """Each proposal with its result at the gate, and then the modules that were inherited and not proposed."""
    tried: list[TriedChange] = []
    latest: dict[str | None, Module] = {}
    for _, vetted in run.training_events("proposal", ScreenedProposal):
        module, change = vetted.proposal.module, vetted.proposal.change
        diff = _diff(_text_of(latest.get(module.id) or latest.get(module.forked_from)), _text_of(module))
        latest[module.id] = module
        fate, outcome = ("rejected", f"It was rejected: {vetted.problem}") if vetted.problem else ("tried", "")
        summary = f"{change} {module.id}: {module.description}"
        tried.append(
            TriedChange(len(tried) + 1, module.node, summary, fate, outcome, {module.id: diff}, module=module.id)
        )
        tried[-1].evidence = vetted.proposal.evidence
    for _, gate in run.training_events("gate", Change):
        waiting = (each for each in tried if (each.fate, each.node, each.module) == ("tried", gate.node, gate.module))
        if gate.change == "inherit" or (found := next(waiting, None)) is None:
            found = TriedChange(
                len(tried) + 1, gate.node, f"{gate.change} {gate.module}", "", "", {}, module=gate.module
            )
            found.offered_by = _parent_of(gate.node) if gate.change == "inherit" else None
            tried.append(found)
        found.fate, found.evidence = "kept" if gate.kept else "dropped", gate.evidence
        found.outcome = (
            f"In iteration {gate.iteration}, on {', '.join(gate.tasks)}, it was {found.fate}: {gate.counts}."
        )
    return tried


def own_parts_of(run: VerifiedRun, candidates: Candidates) -> OwnParts:
    """Read the agent's own texts from its episodes. That is slow, so it is done only if some harness rewords them."""
    harnesses = [*(each.harness for each in candidates.values()), *(harness for *_, harness in delivered(run))]
    if run.project is None or not any(each.rewords for each in harnesses):
        return {}
    played: dict[str, list[Episode]] = {}
    for folder in [*run.folders("explore"), *([run.test.folder] if run.test else [])]:
        with reading(folder) as ledger:
            for each in ledger.payloads("episode"):
                if each["harness"] == BARE and len(own := played.setdefault(each["task"], [])) < _SAMPLE:
                    own.append(Episode.model_validate(each))
    found = {}
    for task in run.project.tasks:
        episodes = [each.with_sites(run.sites.get(task.id, ())) for each in played.get(task.id, [])]
        prompt = own_prompt_of(run.project, task, episodes)
        found[task.id] = {SYSTEM_PROMPT: DEFAULT_SYSTEM_PROMPT if prompt is None else prompt} | {
            name_at(step.site, TOOL + name): text
            for each in episodes
            for step in each.whole_steps()
            for name, text in descriptions_in(step.action_schema or {}).items()
        }
    return found


def _own_prompts(harness: Harness) -> dict[str, str]:
    """The prompts of the user's own agent that the harness edits, named as its parts are."""
    prompts = {name_at(site, SYSTEM_PROMPT): harness.at_site(site).own_prompt for site in harness.site_numbers}
    return {name: prompt for name, prompt in prompts.items() if prompt is not None}


def delivered_parts(
    run: VerifiedRun, own: OwnParts, candidates: Candidates, tried: Sequence[TriedChange]
) -> list[DeliveredPart]:
    """Each part of the delivered harnesses against the agent as it was. One that several tasks get is listed once."""
    found: dict[tuple[str, str, str], DeliveredPart] = {}
    by_number = {each.number: each for each in tried}
    for task, benchmark, harness in delivered(run):
        for name, part in parts_of(harness).items():
            module = part if isinstance(part, Module) else None
            before = "" if module else {**own.get(benchmark, {}), **_own_prompts(harness)}.get(name, "")
            if (key := (name, before, text := _text_of(part))) not in found:
                authors = [by_number[each.number] for each in _authors(name, harness, candidates)]
                made_by = authors or [each for each in tried if (each.module, each.fate) == (name, "kept")]
                node = module.node if module else authors[-1].node if authors else ""
                examples = len(harness.examples.cases) if module and harness.examples and module.reads_examples else 0
                found[key] = DeliveredPart(name, module, text, _diff(before, text), node, made_by, examples)
            found[key].tasks.append(task)
    return sorted(found.values(), key=lambda each: (each.module is not None, each.name == SKILL))


def delivered(run: VerifiedRun) -> Iterator[tuple[str, str, Harness]]:
    """Each task, the project's task behind it, and its harness: as tested, or until then as trained."""
    if run.test and run.routing:
        known = {name: each.harness for each in run.routing.candidates for name in (each.name, each.harness.id)}
        for task in run.results.tasks:
            harness = known.get(task.harness_id or task.harness, Harness())
            yield task.task, task.benchmark or task.task, harness.with_skill(task.skill)
    elif run.training and run.analysis:
        for node in run.analysis.nodes:
            yield from ((task, task, run.training.harnesses.get(node.id, Harness())) for task in node.ending)


def _authors(name: str, harness: Harness, candidates: Candidates) -> list[CandidateReport]:
    """The candidates in a harness's line of descent that wrote this part of it, the earliest first."""

    def changes_it(candidate: CandidateReport) -> bool:
        parent = candidates[candidate.parent].harness if candidate.parent else Harness()
        return name in changed_parts(parent, candidate.harness)

    def proposer(candidate: CandidateReport) -> CandidateReport:
        """A merge or an inheritance only carries what an earlier proposal wrote."""
        text = _text_of(parts_of(candidate.harness).get(name))
        earlier = (each for each in candidates.values() if each.origin == "proposal" and changes_it(each))
        return next((each for each in earlier if _text_of(parts_of(each.harness).get(name)) == text), candidate)

    unskilled = harness.without_skill()
    candidate, line = next((each for each in candidates.values() if each.harness_id == unskilled.id), None), []
    while candidate:
        line += [candidate if candidate.origin == "proposal" else proposer(candidate)] if changes_it(candidate) else []
        candidate = candidates.get(candidate.parent)
    return line[::-1]

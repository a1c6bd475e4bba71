"""The page's data on training: the tree, and each module's history or each candidate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from trinity.core.data import Record
from trinity.harness.catalogue import starters
from trinity.harness.module import Harness, Module
from trinity.harness.patches import changed_parts, parts_of
from trinity.ledger.reader import reading
from trinity.ledger.records.episodes import Quote
from trinity.ledger.records.training import CandidateReport, Change, Vetted
from trinity.reports.page.diffs import DiffLine, diff_of, written
from trinity.reports.sources import Source

R = TypeVar("R", bound=Record)


@dataclass
class Branch:
    id: str
    #: From 1. Links to it go by this.
    number: int
    name: str
    definition: str
    tasks: tuple[str, ...]
    ending: tuple[str, ...]
    children: list["Branch"]


@dataclass
class Version:
    module: Module
    #: Why it never reached the gate.
    problem: str | None = None
    evidence: tuple[Quote, ...] = ()
    #: The diff from the version before it, or from the module that it was forked from.
    diff: list[DiffLine] = field(default_factory=list)


@dataclass
class ModuleHistory:
    """All that was tried under one id."""

    versions: list[Version] = field(default_factory=list)
    gates: list[Change] = field(default_factory=list)

    @property
    def kept(self) -> bool:
        return any(gate.kept for gate in self.gates)


def branches_of(source: Source) -> dict[str, Branch]:
    """The nodes of the capability tree by id, the root first."""
    analysis, branches = source.analysis, dict[str, Branch]()
    for number, node in enumerate(analysis.nodes if analysis else (), 1):
        capability = analysis and analysis.capability_of(node)
        definition = capability.definition if capability else ""
        branches[node.id] = Branch(node.id, number, node.capability or node.id, definition, node.tasks, node.ending, [])
        if node.parent is not None:
            branches[node.parent].children.append(branches[node.id])
    return branches


def open_objections(source: Source) -> list[tuple[str, str]]:
    """What the reviewer still held against the tree in its last round, with the subject of each review."""
    reviews = source.analysis.reviews if source.analysis else ()
    last, unanswered = [each for each in reviews if each.round == reviews[-1].round], ["It gave no usable answer."]
    return [
        (each.subject, text) for each in last for text in (unanswered if each.objections is None else each.objections)
    ]


def histories_of(source: Source) -> dict[str, ModuleHistory]:
    """By module id, the kept ones first."""
    found: dict[str, ModuleHistory] = {}
    for _, vetted in events_of(source, "proposal", Vetted):
        version = Version(vetted.proposal.module, vetted.problem, vetted.proposal.evidence)
        found.setdefault(version.module.id, ModuleHistory()).versions.append(version)
    # Modules that were picked or imported have no proposal of their own.
    harnesses = source.training.harnesses.values() if source.training else ()
    others = {each.module.id: each.module for each in starters()} | {
        m.id: m for each in harnesses for m in each.modules
    }
    for _, change in events_of(source, "gate", Change):
        history = found.setdefault(change.module, ModuleHistory())
        history.gates.append(change)
        if not history.versions and change.module in others:
            history.versions.append(Version(others[change.module], evidence=change.evidence))
    for history in found.values():
        for place, version in enumerate(history.versions):
            origin = found.get(version.module.forked_from or "", ModuleHistory()).versions
            earlier = history.versions[:place] or [each for each in origin if each.problem is None]
            version.diff = diff_of(written(earlier[-1].module), written(version.module)) if earlier else []
    return dict(sorted(found.items(), key=lambda item: not item[1].kept))


def candidates_of(source: Source) -> dict[int, CandidateReport]:
    return {each.number: each for _, each in events_of(source, "candidate", CandidateReport)}


def candidate_diffs(
    source: Source, candidates: Mapping[int, CandidateReport], own: Mapping[str, Mapping[str, str]]
) -> dict[int, dict[str, list[DiffLine]]]:
    """For each candidate of a search, the diff of each part that differs from its parent's, or the agent's `own`."""
    tasks, found = {node.id: node.tasks for node in source.analysis.nodes} if source.analysis else {}, {}
    for each in candidates.values():
        old = candidates[each.parent].harness if each.parent else Harness()
        before, after = ({**own.get(tasks[each.node][0], {}), **parts_of(harness)} for harness in (old, each.harness))
        found[each.number] = {
            name: diff_of(written(before.get(name)), written(after.get(name)))
            for name in changed_parts(old, each.harness)
        }
    return found


def events_of(source: Source, kind: str, shape: type[R]) -> Iterator[tuple[str, R]]:
    """The train stage's events of one kind, each with its address."""
    if stage := source.stages.get("train"):
        with reading(stage.folder) as ledger:
            for payload in ledger.payloads(kind, stage.begun_at):
                yield payload.pop("address"), shape.model_validate(payload)

"""The page's data on training: the tree, and each module's history or each candidate."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from trinity.core.data import Record, legible
from trinity.core.text import clip
from trinity.harness.module import Harness, Module
from trinity.harness.patches import changed_parts, parts_of
from trinity.harness.starters import starters
from trinity.ledger.reader import reading
from trinity.ledger.records.episodes import Quote
from trinity.ledger.records.training import Attempt, CandidateReport, CaseBatch, Change, Vetted, without_images
from trinity.reports.metrics import RunMetrics
from trinity.reports.page.changes import DiffLine, diff_of, written
from trinity.reports.training import WorldFigures
from trinity.reports.verified import VerifiedRun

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


def branches_of(source: VerifiedRun) -> dict[str, Branch]:
    """The nodes of the capability tree by id, the root first."""
    analysis, branches = source.analysis, dict[str, Branch]()
    for number, node in enumerate(analysis.nodes if analysis else (), 1):
        capability = analysis and analysis.capability_of(node)
        definition = capability.definition if capability else ""
        branches[node.id] = Branch(node.id, number, node.capability or node.id, definition, node.tasks, node.ending, [])
        if node.parent is not None:
            branches[node.parent].children.append(branches[node.id])
    return branches


def open_objections(source: VerifiedRun) -> list[tuple[str, str]]:
    """What the reviewer still held against the tree in its last round, with the subject of each review."""
    reviews = source.analysis.reviews if source.analysis else ()
    last, unanswered = [each for each in reviews if each.round == reviews[-1].round], ["It gave no usable answer."]
    return [
        (each.subject, text) for each in last for text in (unanswered if each.objections is None else each.objections)
    ]


def histories_of(source: VerifiedRun) -> dict[str, ModuleHistory]:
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


def candidates_of(source: VerifiedRun) -> dict[int, CandidateReport]:
    return {each.number: each for _, each in events_of(source, "candidate", CandidateReport)}


def candidate_diffs(
    source: VerifiedRun, candidates: Mapping[int, CandidateReport], own: Mapping[str, Mapping[str, str]]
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


def events_of(source: VerifiedRun, kind: str, shape: type[R]) -> Iterator[tuple[str, R]]:
    """The train stage's events of one kind, each with its address."""
    if stage := source.stages.get("train"):
        with reading(stage.folder) as ledger:
            for payload in ledger.payloads(kind, stage.begun_at):
                yield payload.pop("address"), shape.model_validate(payload)


_CASES_SHOWN, _CASE_CHARS = 20, 400


@dataclass
class WorldCard:
    #: From 1. Links to it go by this.
    number: int
    node: str
    task: str
    name: str
    idea: str
    problem: str | None
    #: Of a tuned or a coded world.
    attempts: list[Attempt] = field(default_factory=list)
    #: Of generated cases.
    batches: list[CaseBatch] = field(default_factory=list)
    #: Only a search that is sealed has them.
    figures: WorldFigures | None = None

    def cases(self, *, refused: bool) -> list[tuple[str, str]]:
        """A sample of the cases that were kept, each with its aspect, or of those refused, each with the reason."""
        found = [each for batch in self.batches for each in batch.cases if bool(each.refused_by) == refused]
        return [
            (
                clip(legible(without_images(each.instance)), _CASE_CHARS),
                f"{each.refused_by}: {each.problem}" if refused else each.aspect,
            )
            for each in found[:: len(found) // _CASES_SHOWN + 1]
        ]


def worlds_of(source: VerifiedRun, run: RunMetrics) -> list[WorldCard]:
    attempts, batches = defaultdict[str, list[Attempt]](list), defaultdict[str, list[CaseBatch]](list)
    for address, attempt in events_of(source, "world", Attempt):
        attempts[_world_at(address)].append(attempt)
    for address, batch in events_of(source, "cases", CaseBatch):
        batches[_world_at(address)].append(batch)
    if run.search and run.search.worlds:
        return [
            WorldCard(
                each.number,
                each.node,
                each.task,
                each.name or each.kind,
                each.idea,
                each.problem,
                attempts[str(each.number)],
                batches[str(each.number)],
                each,
            )
            for each in run.search.worlds
        ]
    cards: list[WorldCard] = []
    for own in attempts.values():
        last = own[-1]
        name, idea = (last.program.name, last.program.idea) if last.program else ("tuned", "")
        cards.append(WorldCard(len(cards) + 1, last.node, last.task, name, idea, last.problem, attempts=own))
    for versions in batches.values():
        batch = versions[-1]
        cards.append(
            WorldCard(len(cards) + 1, batch.node, batch.task, batch.name, batch.idea, batch.problem, batches=versions)
        )
    return cards


def _world_at(address: str) -> str:
    """The number of a search's world, or else the address that a world's attempts share."""
    return found[1] if (found := re.search(r"/built=(\d+)/", address)) else address.rpartition("/")[0]

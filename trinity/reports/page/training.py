"""The page's data on training: the tree, each module's history or each candidate, and each world."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from trinity.core.data import Record, compact
from trinity.evaluation.evidence import Quote
from trinity.harness.catalogue import starters
from trinity.harness.module import Harness, Module
from trinity.ledger.reader import Reader
from trinity.reports.sources import Source
from trinity.stages.analyse.stage import Analysis
from trinity.stages.train.proposers.explorer import Vetted
from trinity.stages.train.results import Change
from trinity.stages.train.search.archive import CandidateReport
from trinity.stages.train.search.patches import changed_parts, parts_of, text_of_part
from trinity.stages.train.worlds.attempts import Attempt

R = TypeVar("R", bound=Record)


@dataclass
class Branch:
    name: str
    definition: str
    tasks: tuple[str, ...]
    ending: tuple[str, ...]
    modules: list[str]
    children: list["Branch"]


@dataclass
class Version:
    module: Module
    #: Why it never reached the gate.
    problem: str | None = None
    evidence: tuple[Quote, ...] = ()
    #: The diff from the version before it, or from the module that it was forked from.
    diff: list[str] = field(default_factory=list)


@dataclass
class ModuleHistory:
    """All that was tried under one id."""

    versions: list[Version] = field(default_factory=list)
    gates: list[Change] = field(default_factory=list)

    @property
    def kept(self) -> bool:
        return any(gate.kept for gate in self.gates)


def tree_of(source: Source) -> Branch | None:
    if (output := source.output("analyse")) is None:
        return None
    analysis, harnesses = Analysis.model_validate_json(output), source.training.harnesses if source.training else {}
    branches: dict[str | None, Branch] = {}
    for node in analysis.nodes:
        capability = analysis.capability_of(node)
        modules = [*parts_of(harnesses[node.id])] if node.id in harnesses else []
        definition = capability.definition if capability else ""
        branches[node.id] = Branch(node.capability or node.id, definition, node.tasks, node.ending, modules, [])
        if node.parent is not None:
            branches[node.parent].children.append(branches[node.id])
    return branches[analysis.nodes[0].id]


def histories_of(source: Source) -> dict[str, ModuleHistory]:
    """By module id, the kept ones first."""
    found: dict[str, ModuleHistory] = {}
    for _, vetted in _events(source, "proposal", Vetted):
        version = Version(vetted.proposal.module, vetted.problem, vetted.proposal.evidence)
        found.setdefault(version.module.id, ModuleHistory()).versions.append(version)
    # Modules that were picked or imported have no proposal of their own.
    harnesses = source.training.harnesses.values() if source.training else ()
    others = {each.module.id: each.module for each in starters()} | {
        m.id: m for each in harnesses for m in each.modules
    }
    for _, change in _events(source, "gate", Change):
        history = found.setdefault(change.module, ModuleHistory())
        history.gates.append(change)
        if not history.versions and change.module in others:
            history.versions.append(Version(others[change.module], evidence=change.evidence))
    for history in found.values():
        for place, version in enumerate(history.versions):
            origin = found.get(version.module.forked_from or "", ModuleHistory()).versions
            earlier = history.versions[:place] or [each for each in origin if each.problem is None]
            version.diff = _diff(earlier[-1].module, version.module) if earlier else []
    return dict(sorted(found.items(), key=lambda item: not item[1].kept))


def changes_of(source: Source) -> dict[int, dict[str, list[str]]]:
    """For each candidate of a search, the diff of each part that differs from its parent's."""
    harnesses, found = {0: Harness()}, {}
    for _, each in _events(source, "candidate", CandidateReport):
        old, harnesses[each.number] = harnesses[each.parent], each.harness
        before, after = parts_of(old), parts_of(each.harness)
        found[each.number] = {
            name: _diff_of(_written(before.get(name)), _written(after.get(name)), name, name)[2:]
            for name in changed_parts(old, each.harness)
        }
    return found


def _written(part: str | Module | None) -> str:
    parameters = f"parameters: {compact(part.parameters)}\n" if isinstance(part, Module) and part.parameters else ""
    return parameters + text_of_part(part)


def worlds_of(source: Source) -> list[list[Attempt]]:
    """The attempts at each world."""
    found: dict[str, list[Attempt]] = {}
    for address, attempt in _events(source, "world", Attempt):
        found.setdefault(address.rpartition("/")[0], []).append(attempt)
    return list(found.values())


def _diff(old: Module, new: Module) -> list[str]:
    return _diff_of(text_of_part(old), text_of_part(new), old.id, new.id)


def _diff_of(before: str, after: str, old_name: str, new_name: str) -> list[str]:
    return list(difflib.unified_diff(before.splitlines(), after.splitlines(), old_name, new_name, lineterm="", n=2))


def _events(source: Source, kind: str, shape: type[R]) -> Iterator[tuple[str, R]]:
    if stage := source.stages.get("train"):
        with Reader.open(stage.folder) as ledger:
            for payload in ledger.payloads(kind, stage.begun_at):
                yield payload.pop("address"), shape.model_validate(payload)

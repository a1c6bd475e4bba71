"""The protocols. Each is a preset of replaceable parts, and no stage asks which one it runs under."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from trinity.config.project import Project
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis, Exploration
from trinity.ledger.records.training import Training
from trinity.runtime.context import Context
from trinity.stages.analyse import Effort, fixed_effort, scaled_effort
from trinity.stages.discover.splits import Quotas
from trinity.stages.pipeline.workloads import Workload, gated_workload, search_workload
from trinity.stages.route.parts import RoutingParts
from trinity.stages.route.skills import CheckedSkills, Skills
from trinity.stages.train import budgeted, gated
from trinity.stages.train.proposers.picker import pick
from trinity.stages.train.proposers.writer import write
from trinity.stages.train.search import paper, sequential
from trinity.stages.train.search.node import TrainingParts
from trinity.stages.train.worlds.request import WorldChecks


@dataclass(frozen=True)
class Preset:
    quotas: Callable[[Project], Quotas]
    analysis: Callable[[Project], Effort]
    train: Callable[[Context, Handoff, Exploration, Analysis], Awaitable[Training]]
    routing: RoutingParts
    #: For an estimate's low end, or with True its high end.
    workload: Callable[[Project, bool], Workload]


def _gated(training: TrainingParts, routing: RoutingParts) -> Preset:
    workload = partial(gated_workload, training.gate_cases)
    return Preset(partial(gated.quotas, training), fixed_effort, partial(gated.train, training), routing, workload)


PROTOCOLS = {
    "search": Preset(
        budgeted.quotas,
        scaled_effort,
        budgeted.search,
        RoutingParts(CheckedSkills, skills_by_default=lambda _: False, prunes=True, forfeits=False),
        search_workload,
    ),
    "sequential": _gated(
        TrainingParts(
            search=sequential.SequentialTrainer,
            proposers=(pick, write),
            worlds=WorldChecks(shortcuts=True, review=True, validation=False),
            offers_bare=True,
            gate_cases=sequential.gate_cases,
            caveat=lambda _: None,
        ),
        RoutingParts(CheckedSkills, skills_by_default=lambda each: each.author_codes, prunes=True, forfeits=False),
    ),
    "paper": _gated(
        TrainingParts(
            search=paper.PaperTrainer,
            proposers=(pick, write),
            worlds=WorldChecks(shortcuts=False, review=False, validation=True),
            offers_bare=False,
            gate_cases=lambda _: 0,
            caveat=paper.departures,
        ),
        RoutingParts(Skills, skills_by_default=lambda _: True, prunes=False, forfeits=True),
    ),
}


def protocol_of(project: Project) -> Preset:
    return PROTOCOLS[project.training.protocol]

"""The protocols. Each is a preset of replaceable parts, and no stage asks which one it runs under."""

from dataclasses import dataclass

from trinity.config.project import Project
from trinity.stages.route.parts import RoutingParts
from trinity.stages.route.skills import CheckedSkills, Skills
from trinity.stages.train.proposers.picker import pick
from trinity.stages.train.proposers.writer import write
from trinity.stages.train.search import paper, sequential
from trinity.stages.train.search.node import TrainingParts
from trinity.stages.train.worlds.attempts import WorldChecks


@dataclass(frozen=True)
class Preset:
    training: TrainingParts
    routing: RoutingParts


PROTOCOLS = {
    "sequential": Preset(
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
    "paper": Preset(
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

"""The replaceable parts of routing. A protocol is a preset of them."""

from collections.abc import Callable
from dataclasses import dataclass

from trinity.config.project import Project
from trinity.harness.router import RouterSettings
from trinity.stages.route.skills import Skills


@dataclass(frozen=True)
class RoutingParts:
    skills: type[Skills]
    #: Are skills written when the project does not say?
    skills_by_default: Callable[[Project], bool]
    #: The router is not offered candidates that practice has clearly beaten.
    prunes: bool
    #: A task for which the router gives no usable choice loses every case. Otherwise it runs bare.
    forfeits: bool

    def prepares_skills(self, project: Project) -> bool:
        return self.skills_by_default(project) if project.evaluation.skills is None else project.evaluation.skills

    def router_settings(self, project: Project) -> RouterSettings:
        limits = project.authoring
        return RouterSettings(
            max_tokens=limits.max_tokens, opening_chars=limits.evidence_chars // 4, prunes=self.prunes
        )

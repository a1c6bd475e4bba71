"""How much the analysis reads and asks."""

import math
from dataclasses import dataclass

from trinity.config.project import Project
from trinity.config.tables import Authoring

#: Under a scaled effort, each proposer and each round of reviews needs this many behaviours.
_BEHAVIOURS_A_REQUEST = 6
CHARS_PER_TOKEN = 4


@dataclass(frozen=True)
class Effort:
    limits: Authoring
    #: Is there any reader for the behaviours, and any use for a tree?
    names_behaviours: bool = True
    builds_tree: bool = True
    #: The analyst and the reviewer read the agent's prompt and tools, and this much of whole episodes. 0: excerpts.
    whole_chars: int = 0
    scales: bool = False

    def proposers(self, behaviours: int) -> int:
        wanted = math.ceil(behaviours / _BEHAVIOURS_A_REQUEST) if self.scales else math.inf
        return int(min(self.limits.proposers, wanted))

    def review_rounds(self, behaviours: int) -> int:
        wanted = (behaviours - 1) // _BEHAVIOURS_A_REQUEST if self.scales else math.inf
        return int(min(self.limits.review_rounds, wanted))


def fixed_effort(project: Project) -> Effort:
    return Effort(project.authoring)


def scaled_effort(project: Project) -> Effort:
    """A single task needs no tree, and then only an author that writes its own changes reads the behaviours."""
    several, limits = len(project.cohort("train")) > 1, project.authoring
    return Effort(
        limits,
        names_behaviours=several or (project.author_codes and project.training.proposer is None),
        builds_tree=several,
        whole_chars=limits.reading_tokens * CHARS_PER_TOKEN // 2 * project.author_codes,
        scales=True,
    )

"""How much each kind of protocol plays and asks in training, from a plausible minimum to a maximum."""

from collections.abc import Callable
from typing import NamedTuple

from trinity.config.project import Project
from trinity.stages.analyse import CHARS_PER_TOKEN
from trinity.stages.train.legs import default_episodes
from trinity.stages.train.proposers.author import MOST_TURNS
from trinity.stages.train.search.node_worlds import PROPOSALS_A_WORLD
from trinity.stages.train.search.rounds import default_proposals
from trinity.stages.train.worlds.case_creator import MOST_VERSIONS
from trinity.stages.train.worlds.request import SCREENING_EPISODES

#: A search that soon finds nothing more to propose ends after about this many episodes a task, or half its budget.
_SHORT_SEARCH = 100


class Workload(NamedTuple):
    #: After exploration.
    episodes: float
    written: float
    reviewed: float
    #: The size of a full prompt of the author.
    prompt_chars: int


def gated_workload(gate_cases: Callable[[Project], int], project: Project, high: bool) -> Workload:
    """At the low end half the tasks get a module, at once. At the high end every attempt and gate runs to its limit."""
    tasks, settings, limits = len(project.cohort("train")), project.training, project.authoring
    # A node's turn in one iteration. A tree has about two nodes for each task at most.
    turns = 2 * tasks * settings.iterations if high else tasks / 2 * min(settings.iterations, 1)
    worlds = settings.world_attempts if high else min(settings.world_attempts, 1)
    modules = settings.module_attempts if high and project.author_codes else 1
    pairs = settings.gate_pairs if high else gate_cases(project)
    in_turn = worlds * SCREENING_EPISODES + settings.episodes * bool(worlds) + project.exploration.episodes
    in_turn += 2 * pairs + 2 * settings.episodes * modules * high if gate_cases(project) else settings.episodes
    return Workload(
        episodes=in_turn * turns,
        written=turns * (bool(worlds) + worlds * project.author_codes + modules),
        reviewed=turns * worlds * project.author_codes,
        prompt_chars=limits.evidence_chars + limits.code_chars * project.author_codes,
    )


def search_workload(project: Project, high: bool) -> Workload:
    """At the high end the budget is spent, the author takes all its turns, and each world that may be built is."""
    tasks, settings, limits = len(project.cohort("train")), project.training, project.authoring
    budget = settings.max_episodes or default_episodes(project)
    episodes = max(
        (budget if high else min(budget // 2, _SHORT_SEARCH * tasks)) - tasks * project.exploration.episodes, 0
    )
    proposals = settings.max_proposals if high and settings.max_proposals else default_proposals(episodes)
    proposals = 0 if settings.proposer else min(proposals, settings.max_proposals or proposals)
    versions = tasks * settings.world_attempts * high * project.author_codes
    # The reviewer takes each step of all generated cases together. What it plays of an own agent is in the budget.
    batches = (tasks + proposals // PROPOSALS_A_WORLD) * min(settings.world_attempts, MOST_VERSIONS) * bool(versions)
    steps = max((task.action_budget for task in project.cohort("train") if not task.has_own_agent), default=0)
    return Workload(
        episodes=episodes,
        written=proposals * (MOST_TURNS if high and project.author_codes else 1)
        + max(versions, batches)
        + tasks * high,
        reviewed=max(versions, batches * steps),
        prompt_chars=limits.reading_tokens * CHARS_PER_TOKEN if project.author_codes else limits.evidence_chars,
    )

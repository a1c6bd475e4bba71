"""The protocols. Each is a row that picks the parts of the stages, so no stage asks which protocol it runs under.

To add one, give it a row in `PROTOCOLS` and its name to `TrainingConfig.protocol`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from trinity.config.project import Project
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis, Exploration
from trinity.ledger.records.training import Training
from trinity.runtime.context import Context
from trinity.stages.analyse import CHARS_PER_TOKEN, Effort, fixed_effort, scaled_effort
from trinity.stages.cost.stage import FINALISTS, train_for_cost
from trinity.stages.discover.splits import Quotas, small_gate
from trinity.stages.route.stage import RoutingMethod
from trinity.stages.route.tryouts import TRYOUTS
from trinity.stages.train.gate import pairs_needed
from trinity.stages.train.loop import TrainingMethod
from trinity.stages.train.periods import default_episodes
from trinity.stages.train.practice import SearchPractice, opening_episodes
from trinity.stages.train.proposers import Proposer
from trinity.stages.train.proposers.author import MOST_TURNS, ask_author
from trinity.stages.train.proposers.own import ask_own_proposer
from trinity.stages.train.proposers.picker import pick_starter
from trinity.stages.train.racing import RacingRule, default_proposals
from trinity.stages.train.stage import train
from trinity.stages.train.turn_practice import PublishedPractice, SequentialPractice
from trinity.stages.train.turns import GateRule, PublishedRule
from trinity.stages.train.world_choice import MOST_WORLDS
from trinity.stages.train.worlds.case_creator import MOST_VERSIONS
from trinity.stages.train.worlds.creator import SCREENING_EPISODES, WorldChecks

#: A search that soon finds nothing more to propose ends after about this many episodes a task, or half its budget.
#: One that opens with drafts may end after their race.
_SHORT_SEARCH = 100
_PUBLISHED = {"exploration": {"episodes": 5}, "training": {"iterations": 4, "episodes": 5, "world_attempts": 5}}


class Workload(NamedTuple):
    """How much training plays and asks, for the estimate before a run."""

    #: The episodes after exploration, and the calls of the author and of the reviewer.
    episodes: float
    written: float
    reviewed: float
    #: The size of a full prompt of the author.
    prompt_chars: int


@dataclass(frozen=True)
class ProtocolRow:
    #: How many cases of each pool a training task needs.
    quotas: Callable[[Project], Quotas]
    analysis: Callable[[Project], Effort]
    #: None where the goal is cost, which fits policies and proposes nothing.
    training: TrainingMethod | None
    routing: RoutingMethod
    #: The low end of the estimate, or with True its high end.
    workload: Callable[[Project, bool], Workload]
    #: What the project's owner should know before training, if anything.
    caveat: Callable[[Project], str | None] = lambda _: None

    async def train(self, context: Context, handoff: Handoff, exploration: Exploration, analysis: Analysis) -> Training:
        project = context.project
        # Discovery warned of small gate pools too, but the gate's settings may have changed since.
        for task in project.tasks:
            if text := small_gate(task, handoff.pools[task.id], self.quotas(project).least_gate):
                await context.warn(context.address.at(task=task.id), text)
        if text := self.caveat(project):
            await context.warn(context.address.at(protocol=project.training.protocol), text)
        if self.training is None:
            return await train_for_cost(context, handoff, exploration)
        return await train(self.training, context, handoff, exploration, analysis)


def _proposer_of_any_change(project: Project) -> Proposer:
    if project.training.proposer:
        return ask_own_proposer
    return ask_author if project.author_codes else pick_starter


def _proposer_of_one_module(project: Project) -> Proposer:
    return partial(ask_author if project.author_codes else pick_starter, one_module=True)


def _search_quotas(project: Project) -> Quotas:
    explored = project.exploration.episodes
    return Quotas(practice=max(explored, 100), answered_practice=max(explored, 5000), gate=200, least_gate=0)


def _turn_quotas(project: Project, *, has_gate: bool) -> Quotas:
    explored, gate = project.exploration.episodes, max(project.training.iterations, 1) * project.training.gate_pairs
    return Quotas(explored, explored, gate, least_gate=pairs_needed(project) if has_gate else 0)


def _cost_quotas(project: Project) -> Quotas:
    """Finding a loss as small as the margin takes about as many cases as ruling it out."""
    practice = max(project.exploration.episodes, project.evaluation.instances // 2)
    return Quotas(practice, practice, gate=project.evaluation.instances, least_gate=0)


def _cost_workload(project: Project, high: bool) -> Workload:
    """At the low end the finalists need only replies that the members gave alone."""
    quotas, tasks = _cost_quotas(project), len(project.cohort("train"))
    episodes = tasks * ((quotas.practice + quotas.gate) * (1 + len(project.pool)) + high * FINALISTS * quotas.gate)
    return Workload(min(episodes, project.training.max_episodes or episodes), written=0, reviewed=0, prompt_chars=0)


def _search_workload(project: Project, high: bool) -> Workload:
    """At the high end the budget is spent, the author takes all its turns, and each world that may be built is."""
    tasks, settings = len(project.cohort("train")), project.training
    budget = settings.max_episodes or default_episodes(project)
    short = opening_episodes(budget) if project.drafts else _SHORT_SEARCH * tasks
    played = budget if high else min(budget // 2, short)
    episodes = max(played - tasks * project.exploration.episodes, 0)
    proposals = 0 if settings.proposer else _search_proposals(project, episodes, high)
    coded_versions = tasks * settings.world_attempts * high * project.author_codes
    sets_of_cases = tasks * MOST_WORLDS * min(settings.world_attempts, MOST_VERSIONS)
    sets_of_cases *= bool(coded_versions)
    # The reviewer takes each step of all generated cases together. What it plays of an own agent is in the budget.
    steps = max((task.action_budget for task in project.cohort("train") if not task.has_own_agent), default=0)
    return Workload(
        episodes=episodes,
        written=proposals * _calls_a_proposal(project, high) + max(coded_versions, sets_of_cases) + tasks * high,
        reviewed=max(coded_versions, sets_of_cases * steps),
        prompt_chars=_prompt_chars(project),
    )


def _search_proposals(project: Project, episodes: int, high: bool) -> int:
    """At the low end a search ends after its drafts. At the high end every node of the tree opens with its own."""
    most, drafts = project.training.max_proposals, project.drafts
    if high:
        further_nodes = 2 * (len(project.cohort("train")) - 1)
        return most or default_proposals(episodes, drafts) + further_nodes * drafts
    fewest = drafts or default_proposals(episodes, drafts)
    return min(fewest, most or fewest)


def _turn_workload(project: Project, high: bool, *, has_gate: bool) -> Workload:
    """At the low end half the tasks get a module at once. At the high end every attempt and gate runs to its limit."""
    tasks, settings = len(project.cohort("train")), project.training
    # A tree has at most about two nodes for each task.
    turns = 2 * tasks * settings.iterations if high else tasks / 2 * min(settings.iterations, 1)
    worlds = settings.world_attempts if high else min(settings.world_attempts, 1)
    proposals = settings.module_attempts if high and project.author_codes else 1
    pairs = settings.gate_pairs if high else pairs_needed(project)
    practised = worlds * SCREENING_EPISODES + settings.episodes * bool(worlds) + project.exploration.episodes
    tested = 2 * pairs + settings.episodes * proposals * high if has_gate else settings.episodes
    return Workload(
        episodes=turns * (practised + tested),
        written=turns * (bool(worlds) + worlds * project.author_codes + proposals * _calls_a_proposal(project, high)),
        reviewed=turns * worlds * project.author_codes,
        prompt_chars=_prompt_chars(project),
    )


def _calls_a_proposal(project: Project, high: bool) -> int:
    return MOST_TURNS if high and project.author_codes else 1


def _prompt_chars(project: Project) -> int:
    limits = project.authoring
    return limits.reading_tokens * CHARS_PER_TOKEN if project.author_codes else limits.evidence_chars


def _departures_from_paper(project: Project) -> str | None:
    changed = [
        f"{table}.{name} is {own}, not {value}"
        for table, numbers in _PUBLISHED.items()
        for name, value in numbers.items()
        if (own := getattr(getattr(project, table), name)) != value
    ]
    return f"Not as published: {'; '.join(changed)}." if changed else None


PROTOCOLS = {
    "search": ProtocolRow(
        quotas=_search_quotas,
        analysis=scaled_effort,
        training=TrainingMethod(
            proposer=_proposer_of_any_change,
            acceptance=RacingRule,
            practice=SearchPractice,
            world_checks=WorldChecks(
                shortcuts=True,
                review=True,
                validation=False,
                screening=12,
                faithful=True,
                generates=True,
                holds_out=True,
            ),
            takes_turns=False,
        ),
        routing=RoutingMethod(skills_by_default=lambda _: False, tryouts=TRYOUTS),
        workload=_search_workload,
    ),
    "sequential": ProtocolRow(
        quotas=partial(_turn_quotas, has_gate=True),
        analysis=fixed_effort,
        training=TrainingMethod(
            proposer=_proposer_of_one_module,
            acceptance=GateRule,
            practice=SequentialPractice,
            world_checks=WorldChecks(shortcuts=True, review=True, validation=False),
            takes_turns=True,
        ),
        routing=RoutingMethod(skills_by_default=lambda project: project.author_codes),
        workload=partial(_turn_workload, has_gate=True),
    ),
    "paper": ProtocolRow(
        quotas=partial(_turn_quotas, has_gate=False),
        analysis=fixed_effort,
        training=TrainingMethod(
            proposer=_proposer_of_one_module,
            acceptance=PublishedRule,
            practice=PublishedPractice,
            world_checks=WorldChecks(shortcuts=False, review=False, validation=True),
            takes_turns=True,
            offers_bare=False,
        ),
        routing=RoutingMethod(skills_by_default=lambda _: True, as_published=True),
        workload=partial(_turn_workload, has_gate=False),
        caveat=_departures_from_paper,
    ),
}

_FOR_COST = ProtocolRow(
    quotas=_cost_quotas,
    analysis=lambda _: Effort(builds_tree=False),
    training=None,
    routing=RoutingMethod(skills_by_default=lambda _: False),
    workload=_cost_workload,
)


def protocol_of(project: Project) -> ProtocolRow:
    return _FOR_COST if project.training.goal == "cost" else PROTOCOLS[project.training.protocol]

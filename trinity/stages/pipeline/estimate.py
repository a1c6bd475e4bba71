"""Estimating a run's calls and cost: before it starts, and again from what exploration cost."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from trinity.config.model import ModelConfig
from trinity.config.plan import PREPARATION_WORLDS
from trinity.config.prices import is_paid, price_of
from trinity.config.project import Project
from trinity.config.task import Task
from trinity.core.data import compact
from trinity.core.model import Role
from trinity.ledger import query
from trinity.ledger.budget import HOW_TO_SET
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis, Exploration
from trinity.ledger.spending import history_of_run
from trinity.runtime.host import Host
from trinity.stages.pipeline.protocols import protocol_of

_CHARS_PER_TOKEN, _IMAGE_TOKENS, _FRAME_TOKENS = 3.5, 1500, 50


@dataclass(frozen=True)
class Amount:
    calls: int
    #: None when a price is unknown.
    usd: float | None


def test_episodes(project: Project, task: Task, cases: int, candidates: int) -> int:
    """The most episodes that one task plays in the route stage. Ablations are counted for a harness of two modules."""
    arms = set(project.evaluation.arms)
    # The candidates besides the bare and the routed one are played, and need skills, only for these arms.
    others = max(candidates - 2, 0) if arms & {"random", "oracle"} else 0
    extra = others if "oracle" in arms else "random" in arms
    extra += len(arms & {"skills-only", "modules-only"}) + 2 * len(arms & {"ablations", "equal-tokens"})
    routing = protocol_of(project).routing
    tryouts = routing.tryouts * candidates * (task.cohort == "unseen")
    return (
        cases * (2 + extra) + tryouts + routing.prepares_skills(project) * (1 + others) * (3 * PREPARATION_WORLDS + 1)
    )


def test_calls(project: Project, handoff: Handoff, exploration: Exploration, analysis: Analysis) -> tuple[int, int]:
    """The route stage's calls if its episodes are as long as the longest that was explored, and as the mean."""
    longest = max(episode.calls for episode in exploration.episodes)
    candidates, most, likely = 1 + sum(bool(node.ending) for node in analysis.nodes), 0, 0.0
    for task in project.tasks:
        played = exploration.of(task.id)
        calls = [each.calls + each.environment_calls for each in played] or [min(longest, task.action_budget)]
        pools = handoff.pools[task.id]
        # A task that could not fill its other pools has no further test cases either.
        more = len(pools.practice) >= project.exploration.episodes
        cases = project.evaluation.instances if more else min(project.evaluation.instances, len(pools.test))
        most += 2 + max(calls) * test_episodes(project, task, cases * task.trials, candidates)
        likely += fmean(calls) * test_episodes(project, task, min(cases, len(pools.test)) * task.trials, candidates)
    an_answer = project.calls_per_answer("actor")
    return math.ceil(most * an_answer), math.ceil(likely * an_answer)


async def opening_tokens(host: Host) -> dict[str, float]:
    """For each task, the size of one first turn. Raises TechnicalFailure."""
    sizes = {}
    for task in host.project.tasks:
        environment = host.environments.of(task)
        for instance in await environment.manifest(task.options, 1, 0):
            async with environment.session(task.options, instance) as session:
                seen = session.observation
                text = seen.text + compact([seen.data, session.action_schema])
                sizes[task.id] = _FRAME_TOKENS + len(text) / _CHARS_PER_TOKEN + _IMAGE_TOKENS * len(seen.images)
    return sizes


def estimate(project: Project, openings: Mapping[str, float], *, high: bool) -> Amount:
    """At the low end episodes take one step, and replies are short. At the high end they use all that they may."""
    parts = parts_of_run(
        project, lambda task, count: _acting(project, task, count, openings.get(task.id, 0), high=high), high=high
    )
    known = [part.usd for part in parts if part.usd is not None]
    return Amount(sum(part.calls for part in parts), sum(known) if len(known) == len(parts) else None)


def parts_of_run(project: Project, played: Callable[[Task, float], Amount], *, high: bool) -> list[Amount]:
    """Each task's episodes, then the author's and the reviewer's calls. `played` prices a number of episodes."""
    train, limits, training = project.cohort("train"), project.authoring, protocol_of(project).workload(project, high)
    behaviours = len(train) * (limits.behaviours if high else 1)
    rounds = limits.review_rounds if high else min(limits.review_rounds, 1)

    episodes: dict[str, float] = {}
    for task in project.tasks:
        cases = project.evaluation.instances * task.trials
        episodes[task.id] = test_episodes(project, task, cases, len(train) + 1) if high else cases
    for task in train:
        episodes[task.id] += project.exploration.episodes + training.episodes / len(train)

    effort = protocol_of(project).analysis(project)
    named = len(train) * effort.builds_tree
    arranged = (
        limits.proposers + math.ceil(behaviours / effort.assigned_at_once) * max(rounds, 1) + rounds
    ) * effort.builds_tree
    written = named + arranged + len(project.tasks) + training.written
    reviewed = named + 4 * rounds * effort.builds_tree + training.reviewed
    read = training.prompt_chars / _CHARS_PER_TOKEN / (1 if high else 8)
    answered = limits.max_tokens / (4 if high else 64)
    return [
        *(played(task, episodes[task.id]) for task in project.tasks),
        _priced(project, "author", written, read, answered),
        _priced(project, "reviewer", reviewed, read, answered),
    ]


def _acting(project: Project, task: Task, episodes: float, opening: float, *, high: bool) -> Amount:
    """Price the actor's calls in a number of episodes. `opening` is the size of the first turn, in tokens."""
    agent, steps = project.agent_for(task), task.action_budget if high else 1
    reply = min(agent.max_tokens or math.inf, 1000 if high else 10)
    # The whole episode stays in the context.
    read = len(agent.system_prompt or "") / _CHARS_PER_TOKEN + fmean([opening, steps * (opening + reply)])
    return _priced(project, "actor", episodes * steps, read, reply)


def _priced(project: Project, role: Role, calls: float, read: float, written: float) -> Amount:
    """Price a role's calls. A team's calls are priced at the rate of its most expensive member."""
    calls *= project.calls_per_answer(role)
    prices = [*map(price_of, project.models_behind(role).values())]
    each = [(read * price.input + written * price.output) / 1e6 for price in prices if price]
    return Amount(round(calls), calls * max(each) if len(each) == len(prices) else None)


def unpriced(project: Project) -> list[str]:
    return [name for name, config in _models_of_run(project) if price_of(config) is None]


def _models_of_run(project: Project) -> list[tuple[str, ModelConfig]]:
    projects = [version.project for version in project.given.versions] or [project]
    return [model for each in projects for model in each.models_in_use().items()]


#: The mean calls and dollars of an episode, for each task and, under NULL, for all.
_AN_EPISODE = """
SELECT task, sum(calls) / sum(episodes), sum(usd) / sum(episodes)
FROM (SELECT task, count(*) AS episodes FROM episodes GROUP BY task)
JOIN (SELECT task, count(*) AS calls, sum(coalesce(usd, reserved_usd)) AS usd FROM calls GROUP BY task) USING (task)
GROUP BY ROLLUP (task)
"""
OPEN_BUDGET = "With no training.max_episodes, the search may go on up to the cap, also beyond this estimate."


def announce(host: Host, run: Path, stage: str, *, is_first: bool) -> None:
    """Say what is known as a stage starts. `is_first` means that the command starts with it."""
    project = host.project
    if is_first and project.limits.max_calls is None and (names := unpriced(project)):
        host.progress.say(
            f"No cap holds models.{names[0]}, whose price is unknown. Set its usd_per_mtok, or max_calls."
        )
    if not any(is_paid(config) for _, config in _models_of_run(project)):
        return
    if is_first:
        host.progress.say(_cap(project, run))
    if stage == "analyse" or (is_first and stage in ("train", "route")):
        host.progress.say(_estimate(project, run))


def plans_by_cap(project: Project) -> bool:
    """Whether the search takes its number of episodes from a cap."""
    limits, training = project.limits, project.training
    capped = limits.max_calls is not None or limits.chosen_usd_cap is not None
    return training.protocol == "search" and training.goal == "score" and not training.max_episodes and capped


def _cap(project: Project, run: Path) -> str:
    if (cap := project.limits.usd_cap) is None:
        return 'There is no cap in dollars, since max_usd is "unlimited".'
    paid = history_of_run(run).paid.usd
    text = f"The cap is ${cap:g}" + " by default" * (project.limits.max_usd is None)
    text += f", of which this folder has spent ${paid:,.4f}." if paid else "."
    return text + f" {HOW_TO_SET}" * (project.limits.max_usd is None)


def _estimate(project: Project, run: Path) -> str:
    with query.over([run / "explore"]) as connection:
        measured = {task: (calls or 0, usd) for task, calls, usd in query.with_memory_limit(connection, _AN_EPISODE)}

    def played(task: Task, episodes: float) -> Amount:
        calls, usd = measured.get(task.id, measured[None])
        return Amount(round(episodes * calls), usd and episodes * usd)

    ends = [parts_of_run(project, played, high=high) for high in (False, True)]
    fewest, most = (sum(part.calls for part in parts) for parts in ends)
    low, high = (max(sum(part.usd or 0 for part in parts), 0.01) for parts in ends)
    text = "Estimate for the whole run, with training and the sealed test: "
    text += f"${low:,.2f} to ${high:,.2f}, in {fewest:,} to {most:,} calls."
    if names := unpriced(project):
        text += f" That leaves out models.{names[0]}, whose price is unknown."
    if plans_by_cap(project):
        text += f" {OPEN_BUDGET}"
    fits_itself = plans_by_cap(project) and project.limits.chosen_usd_cap is not None
    if (cap := project.limits.usd_cap) is not None and (low if fits_itself else high) > cap:
        text += f" The run may stop at its cap of ${cap:g}, and goes on once max_usd is raised."
    return text

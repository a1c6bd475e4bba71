"""A tiny run with the project's real models, and a whole run's cost as estimated from it."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trinity.config.project import Project
from trinity.core.errors import LimitReached
from trinity.core.progress import Progress
from trinity.ledger import query
from trinity.runtime.host import open_host
from trinity.stages.pipeline.estimate import Amount, test_episodes, unpriced
from trinity.stages.pipeline.preflight import author_reservations
from trinity.stages.pipeline.protocols import protocol_of
from trinity.stages.pipeline.run import open_run, run_pending
from trinity.stages.train.periods import default_episodes
from trinity.stages.train.racing import default_proposals

#: The trial run's own cap. It is raised if it would not hold this many reservations of the author.
MOST_USD, MOST_CALLS, _RESERVATIONS = 2.0, 300, 3
_TASKS, _EPISODES, _RACE_EPISODES = 3, 3, 10
_STAGES = ("discover", "explore", "analyse", "train")
_SPENT = """
SELECT stage, role IN ('actor', 'environment'), count(*), coalesce(sum(usd), 0)
FROM calls WHERE outcome = 'replied' GROUP BY ALL
"""
_ROLES = """
SELECT role, count(*), avg(input_tokens), avg(output_tokens), avg(thinking_tokens), sum(usd)
FROM calls WHERE outcome IN ('replied', 'discarded') GROUP BY role ORDER BY role
"""
_LOSSES = """
SELECT reason, count(*) FROM episodes
WHERE outcome = 'failed' OR reason LIKE '%max_tokens%' OR reason LIKE '%rejected%' OR reason LIKE '%refused%'
GROUP BY reason ORDER BY reason
"""


@dataclass(frozen=True)
class TrialRun:
    #: For each role: its calls, their mean input, output and thinking tokens, and their dollars.
    roles: list[tuple[str, int, float | None, float | None, float | None, float | None]]
    episodes: int
    #: Why episodes ended for reasons that are not the task's, with their counts.
    faults: list[tuple[str, int]]
    #: What the estimate could not measure.
    gaps: list[str]
    #: By the parts of a run.
    estimate: dict[str, Amount]


async def trial_run(project: Project, folder: Path, progress: Progress) -> TrialRun:
    """Explore a few cases, analyse them and try one proposal, in a run that is thrown away. Raises TrinityError."""
    small, gaps = _shrunk(project), []
    with tempfile.TemporaryDirectory(prefix="trinity-trial-") as scratch:
        async with open_host(small, folder, progress) as host, open_run(host, _STAGES, Path(scratch)) as pending:
            try:
                await run_pending(host, pending, forecasts=False)
            except LimitReached as stop:
                gaps.append(f"The trial run stopped at its cap, so the estimate is too low. It said: {stop}")
        with query.over(each for name in _STAGES if (each := Path(scratch, name)).is_dir()) as connection:
            spent = {(stage, plays): (calls, usd) for stage, plays, calls, usd in connection.execute(_SPENT).fetchall()}
            played = dict(connection.execute("SELECT stage, count(*) FROM episodes GROUP BY stage").fetchall())
            roles, faults = (connection.execute(each).fetchall() for each in (_ROLES, _LOSSES))
    if ("train", False) not in spent and project.training.goal == "score" and not (project.training.proposer or gaps):
        gaps.append("The author was not asked for a proposal, so proposals are left out of the estimate.")
    return TrialRun(roles, sum(played.values()), faults, gaps, _scaled(project, small, spent, played))


def _shrunk(project: Project) -> Project:
    tasks = project.cohort("train")
    tasks = tasks[:: math.ceil(len(tasks) / _TASKS)]
    episodes = min(project.exploration.episodes, _EPISODES)
    kept = project.training.model_dump(include={"starters", "start_from", "proposer", "token_price", "goal", "drafts"})
    kept |= {"max_episodes": episodes * len(tasks) + _RACE_EPISODES * len(tasks), "max_proposals": 1}
    limits = {"max_calls": min(MOST_CALLS, _or_more(project.limits.max_calls))}
    needed = [_RESERVATIONS * each.usd for each in author_reservations(project).values() if each.usd < math.inf]
    limits |= (
        {"max_usd": min(max([MOST_USD, *needed]), _or_more(project.limits.usd_cap))} if not unpriced(project) else {}
    )
    return project.model_copy(
        update={
            "tasks": tasks,
            "discover": None,
            "dask": None,
            "limits": project.limits.model_copy(update=limits),
            "exploration": project.exploration.model_copy(update={"episodes": episodes}),
            "training": type(project.training)(world_attempts=0, **kept),
            # Training sets aside what the test would cost.
            "evaluation": type(project.evaluation)(instances=1, skills=False),
        }
    )


def _or_more(cap: float | None) -> float:
    return math.inf if cap is None else cap


def _scaled(
    project: Project, small: Project, spent: Mapping[tuple[str, bool], tuple[int, float]], played: Mapping[str, int]
) -> dict[str, Amount]:
    priced, train, settings = not unpriced(project), len(project.cohort("train")), project.training

    def amount(times: float, *parts: tuple[str, bool]) -> Amount:
        calls, usd = (sum(spent.get(part, (0, 0))[place] for part in parts) * times for place in (0, 1))
        return Amount(round(calls), usd if priced else None)

    def episodes(count: float) -> Amount:
        return amount(count / max(sum(played.values()), 1), ("explore", True), ("train", True))

    explored = train * project.exploration.episodes
    if settings.protocol == "search" and settings.goal == "score":
        raced = float(max((settings.max_episodes or default_episodes(project)) - explored, 0))
        proposals = float(settings.max_proposals or default_proposals(round(raced), project.drafts))
    else:
        low, high = (protocol_of(project).workload(project, end) for end in (False, True))
        raced, proposals = math.sqrt(low.episodes * high.episodes), math.sqrt(low.written * high.written)
    tested = sum(test_episodes(project, task, project.evaluation.instances * task.trials, 2) for task in project.tasks)
    return {
        "exploration": episodes(explored),
        "analysis": amount(train / len(small.tasks), ("analyse", False)),
        "proposals": amount(proposals, ("train", False)),
        "training episodes": episodes(raced),
        "sealed test": episodes(tested),
    }

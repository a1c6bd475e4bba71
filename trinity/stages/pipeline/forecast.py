"""What a run with a paid model says early on: its cap, and once it has explored, what all of it will cost."""

from pathlib import Path

from trinity.config.prices import is_paid
from trinity.config.project import Project
from trinity.config.task import Task
from trinity.ledger import query
from trinity.ledger.budget import HOW_TO_SET
from trinity.ledger.spending import history_of_run
from trinity.runtime.host import Host
from trinity.stages.pipeline.estimate import Amount, parts_of_run
from trinity.stages.pipeline.preflight import unpriced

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
    if not any(map(is_paid, project.models_in_use().values())):
        return
    if is_first:
        host.progress.say(_cap(project, run))
    if stage == "analyse" or (is_first and stage in ("train", "route")):
        host.progress.say(_estimate(project, run))


def plans_by_cap(project: Project) -> bool:
    """Whether the search takes its number of episodes from a cap."""
    limits, training = project.limits, project.training
    capped = limits.max_calls is not None or limits.chosen_usd_cap is not None
    return training.protocol == "search" and not training.max_episodes and capped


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

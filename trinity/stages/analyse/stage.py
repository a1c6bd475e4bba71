"""From explored episodes to a frozen capability tree."""

from functools import partial

from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.core.grouping import interleave
from trinity.ledger.records.analysis import Analysis, Behaviour
from trinity.ledger.records.episodes import Exploration
from trinity.runtime.context import Context
from trinity.stages.analyse.behaviours import find_behaviours
from trinity.stages.analyse.effort import Effort
from trinity.stages.analyse.induction import induce
from trinity.stages.analyse.tree import build_tree


async def analyse(effort: Effort, context: Context, exploration: Exploration) -> Analysis:
    tasks = context.project.cohort("train")
    context.progress.begin("analyse", len(tasks) + 1)
    by_task = await together(
        _analyse_task(effort, context, task, exploration) for task in tasks if effort.names_behaviours
    )
    found = [behaviour for behaviours in by_task for behaviour in behaviours]
    accepted = [behaviour for behaviour in found if behaviour.accepted]
    induction = await context.tracker.task("induce capabilities", partial(induce, effort, context, accepted))
    catalogue, assigned = induction.catalogue, induction.behaviours
    context.progress.advance()
    needs = {
        task.id: {each.capability for each in assigned if each.task == task.id and each.capability} for task in tasks
    }
    return Analysis(
        behaviours=(*assigned, *(behaviour for behaviour in found if not behaviour.accepted)),
        capabilities=tuple(each for each in catalogue if any(each.key in keys for keys in needs.values())),
        nodes=build_tree(needs, {task.id: task.domain_name for task in tasks}),
        reviews=tuple(induction.reviews),
    )


async def _analyse_task(effort: Effort, context: Context, task: Task, exploration: Exploration) -> list[Behaviour]:
    work = partial(
        find_behaviours, effort, context, task, interleave(exploration.of(task.id), exploration.logs_of(task.id))
    )
    behaviours = await context.tracker.task(f"analyse {task.id}", work)
    context.progress.advance()
    return behaviours

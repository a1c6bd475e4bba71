"""A project that lists its tasks needs no search: its handoff is that list, checked and dealt into pools."""

from trinity.adapters.check import check_tasks
from trinity.config.project import Project, Task
from trinity.core.errors import BadInput, TechnicalFailure
from trinity.harness.export import Export
from trinity.runtime.context import Context
from trinity.runtime.episode import Pool
from trinity.stages.discover.pools import Pools, deal
from trinity.stages.output import Output, readable


class Handoff(Output):
    #: By task.
    pools: dict[str, Pools]

    def files(self) -> dict[str, bytes]:
        return {"handoff.json": readable(self)}

    def owners(self) -> dict[str, Pool]:
        """The pool of every dealt case."""
        names: tuple[Pool, ...] = ("practice", "gate", "test")
        return {case.id: name for name in names for pools in self.pools.values() for case in getattr(pools, name)}


async def discover(context: Context) -> Handoff:
    tasks = context.project.tasks
    context.progress.begin("discover", len(tasks))
    findings = await check_tasks(context.environments, tasks)
    if problems := [f"tasks[{task}]: {problem}" for task, problem in findings.items() if problem]:
        raise BadInput("\n".join(problems))
    owners = dealt_before(context.project)
    pools = {task.id: await _deal(context, task, owners) for task in tasks}
    await _keep_sources(context)
    return Handoff(pools=pools)


def dealt_before(project: Project) -> dict[str, Pool]:
    """The cases of the project's export keep their pools, so none that it was trained on is ever tested."""
    if project.given.export is None:
        return {}
    export = Export.model_validate(project.given.export)
    tested: dict[str, Pool] = dict.fromkeys(export.tested_on, "test")
    return tested | export.trained_on


async def _deal(context: Context, task: Task, owners: dict[str, Pool]) -> Pools:
    project = context.project
    gates = max(project.training.iterations, 1) if task.cohort == "train" else 0
    quotas: dict[Pool, int] = {
        "practice": project.exploration.episodes,
        "gate": gates * project.training.gate_pairs,
        "test": project.evaluation.instances,
    }
    try:
        pools = (await deal(context.environments.of(task), project.seed, quotas, owners)).filled()
    except TechnicalFailure as failure:
        raise BadInput(f"tasks[{task.id}]: {failure}.") from None
    if not pools.test:
        raise BadInput(f"tasks[{task.id}]: all its instances stand in other tasks' gate pools. Give it its own.")
    hint = "If its instances differ in hidden ways, define initial_state() in its driver."
    if not pools.disjoint:
        text = f"{task.id} has too few distinct cases for disjoint pools, so its test is not sealed. {hint}"
        await context.warn(context.address.at(task=task.id), text)
    elif len(pools.test) < quotas["test"]:
        text = f"{task.id} has only {len(pools.test)} distinct test cases of {quotas['test']} asked for. {hint}"
        await context.warn(context.address.at(task=task.id), text)
    context.progress.advance()
    return pools


async def _keep_sources(context: Context) -> None:
    """Store the code of drivers in files, so that a run can be replayed without its project."""
    for task in context.project.tasks:
        if task.driver_is_file:
            sources = (await context.environments.of(task).describe()).sources
            stored = {path: context.journal.artifacts.put(text.encode()) for path, text in sources.items()}
            await context.journal.record(
                "sources",
                context.address.at(driver=task.driver),
                {"driver": task.driver, "folder": str(context.environments.folder), "files": {**stored}},
            )

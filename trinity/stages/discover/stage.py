"""The handoff: the tasks that the project lists and those that a search finds, checked and split into pools."""

from collections.abc import Mapping

from trinity.adapters.check import check_tasks
from trinity.adapters.environment import CatalogueTask, Environments
from trinity.adapters.loading import installed_drivers
from trinity.config.tables import Discover
from trinity.config.task import Task
from trinity.core.data import JsonObject
from trinity.core.errors import BadInput, TechnicalFailure, blaming_task
from trinity.ledger.records.discovery import Handoff, Pools
from trinity.runtime.context import Context
from trinity.stages.discover.logs import import_logs
from trinity.stages.discover.matching import task_of
from trinity.stages.discover.register import Register, group_of
from trinity.stages.discover.splits import Quotas, open_register, repeats_notice, split_task
from trinity.stages.discover.survey import survey


async def discover(context: Context, quotas: Quotas) -> Handoff:
    listed, config = context.project.tasks, context.project.discover
    findings = await check_tasks(context.environments, listed)
    if problems := [f"tasks[{task}]: {problem}" for task, problem in findings.items() if problem]:
        raise BadInput("\n".join(problems))
    register = open_register(context.project, context.environments.folder)
    pools = await _split_listed(context, register, quotas)
    logs = {task.id: await import_logs(context, task, pools, register) for task in listed if task.logs}
    if config is None:
        return Handoff(pools=pools, logs=logs, instances=context.project.evaluation.instances)
    offers, sources = await offers_of(context.environments, config)
    await _keep_sources(context, sources)
    library = await survey(context, config, offers)
    context.progress.begin("discover", len(library.runnable))
    tasks = []
    for found in library.runnable:
        assert found.offer is not None
        task = task_of(found.id, found.offer, config).model_copy(
            update={"cohort": found.cohort, "domain": found.direction}
        )
        try:
            pools[task.id] = await _split(context, task, register, quotas)
            tasks.append(task)
        except BadInput as problem:
            await context.warn(context.address.at(task=task.id), "A discovered task is left out: ", problem.notice)
    fingerprints = {task.id: await context.environments.of(task).fingerprint() for task in tasks}
    return Handoff(pools=pools, tasks=tuple(tasks), fingerprints=fingerprints, library=library, logs=logs)


async def offers_of(
    environments: Environments, config: Discover
) -> tuple[list[CatalogueTask], dict[str, dict[str, str]]]:
    """Return the tasks in all the drivers' catalogues, and the source code of each driver that is a file."""
    offers, sources = [], {}
    for driver in installed_drivers() if config.drivers is None else config.drivers:
        try:
            catalogue = await environments.catalogue(driver)
        except TechnicalFailure as failure:
            raise BadInput(f"discover.drivers: {driver}: {failure}. Mend it, or list only the others.") from None
        if not catalogue.entries and config.drivers is not None:
            raise BadInput(f"discover.drivers: {driver} offers nothing. Give it a function catalogue().")
        offers += [CatalogueTask(driver=driver, **dict(entry)) for entry in catalogue.entries]
        sources[driver] = catalogue.sources
    return offers, sources


async def _split_listed(context: Context, register: Register, quotas: Quotas) -> dict[str, Pools]:
    if tasks := context.project.tasks:
        context.progress.begin("discover", len(tasks))
    pools = {task.id: await _split(context, task, register, quotas) for task in tasks}
    await _keep_sources(
        context, {task.driver: (await context.environments.of(task).describe()).sources for task in tasks}
    )
    return pools


async def _split(context: Context, task: Task, register: Register, quotas: Quotas) -> Pools:
    environment, before = context.environments.of(task), register.seen()
    pools, warnings = await split_task(context.project, environment, register, quotas)
    ids = {case.id for case in pools.practice + pools.gate}
    # Recorded for exports, which have no driver to ask whether a case repeats one of these.
    names: JsonObject = {name: pool for name, pool in register.seen().items() if name not in before and name not in ids}
    if names:
        await context.journal.record("seen", context.address.at(task=task.id), {"cases": names})
    if repeated := await repeats_notice(environment, register):
        context.progress.say(f"{task.id}: {repeated}")
    for pool, text in warnings.items():
        await context.warn(
            context.address.at(task=task.id) if pool == "test" else context.address.at(gate=task.id), text
        )
    context.progress.advance()
    return pools


async def _keep_sources(context: Context, drivers: Mapping[str, Mapping[str, str]]) -> None:
    """Record the project's folder for replay, and its drivers' code in case that folder is gone by then."""
    for driver, sources in drivers.items():
        stored: JsonObject = {path: context.journal.artifacts.put(text.encode()) for path, text in sources.items()}
        kept: JsonObject = {"driver": driver, "folder": str(context.environments.folder), "files": stored}
        await context.journal.record("sources", context.address.at(driver=driver), kept)


async def register_after(handoff: Handoff, context: Context) -> Register:
    """Rebuild the register of seen cases as it was after the split. Raises BadInput."""
    register = open_register(context.project, context.environments.folder)
    register.enter(handoff.owners())
    register.logged += [case for logs in handoff.logs.values() for case in logs.cases()]
    for task in context.project.tasks:
        with blaming_task(task.id):
            for case in handoff.pools[task.id].practice + handoff.pools[task.id].gate:
                await register.identify(context.environments.of(task), case)
                register.enter({group: register.pools[case.id]} if (group := group_of(task, case)) else {})
    return register

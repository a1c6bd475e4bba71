"""The discover stage: check the project's tasks, search for further ones, and split each task's cases into pools."""

from collections.abc import Mapping

from trinity.adapters.check import check_tasks
from trinity.config.tables import Discover
from trinity.config.task import Task
from trinity.core.data import JsonObject, readable
from trinity.core.errors import BadInput, LimitReached
from trinity.core.notices import PROJECT, THIS_RUN, Command, Notice
from trinity.ledger.records.discovery import Handoff, Library, Pools, SearchTerms
from trinity.runtime.context import Context
from trinity.stages.discover.arrange import Arranger, place_tasks, split
from trinity.stages.discover.data_files import DataFiles
from trinity.stages.discover.logs import import_logs
from trinity.stages.discover.matching import Matcher, offers_of, task_of
from trinity.stages.discover.register import Register, open_register
from trinity.stages.discover.runnable import restore_data
from trinity.stages.discover.sources import Sources, open_sources
from trinity.stages.discover.specify import Specifier
from trinity.stages.discover.splits import Quotas, split_task
from trinity.stages.discover.sweep import Sweeper
from trinity.stages.traffic.stage import prepare_traffic


async def discover(context: Context, quotas: Quotas) -> Handoff:
    """Return the handoff, which tells later stages the tasks and their pools. Raises BadInput and LimitReached."""
    project, environments = context.project, context.environments
    findings = await check_tasks(environments, project.tasks)
    if problems := [f"tasks[{task}]: {problem}" for task, problem in findings.items() if problem]:
        raise BadInput("\n".join(problems))
    register = open_register(project, environments.folder)
    if project.tasks:
        context.progress.begin("discover", len(project.tasks))
    pools = {task.id: await _make_pools(context, task, register, quotas) for task in project.tasks}
    await _record_code(
        context, {task.driver: (await environments.of(task).describe()).sources for task in project.tasks}
    )
    logged = [task for task in project.tasks if task.logs and not project.given.only_tests]
    logs = {task.id: await import_logs(context, task, pools, register) for task in logged}
    judges = await prepare_traffic(context)
    if project.discover is None:
        return Handoff(pools=pools, logs=logs, instances=project.evaluation.instances, judges=judges)

    library = await _find_tasks(context, project.discover)
    context.progress.begin("discover", len(library.runnable))
    restore_data(library.runnable, context.journal.artifacts.get, environments.folder)
    tasks = []
    for found in library.runnable:
        assert found.offer is not None
        task = task_of(found.id, found.offer, project.discover, cohort=found.cohort, domain=found.direction)
        try:
            pools[task.id] = await _make_pools(context, task, register, quotas)
            tasks.append(task)
        except BadInput as problem:
            await context.warn(context.address.at(task=task.id), "A discovered task is left out: ", problem.notice)
    fingerprints = {task.id: await environments.of(task).fingerprint() for task in tasks}
    return Handoff(pools=pools, tasks=(*tasks,), fingerprints=fingerprints, library=library, logs=logs, judges=judges)


async def _find_tasks(context: Context, config: Discover) -> Library:
    """Search within the budget, and return the library. Raises LimitReached if the budget ends or gaps remain."""
    offers, code = await offers_of(context.environments, config)
    await _record_code(context, code)
    terms = SearchTerms.of(config, context.journal.find("orders", context.address))
    await context.journal.record("terms", context.address, terms.as_json())
    context.budget.stop_at(terms.turns, str(terms.spent("turns")))
    async with open_sources(context, config, terms) as sources:
        library = await _search_in_rounds(context, config, terms, sources, Matcher(context, config, offers))
    if library is None:
        raise LimitReached("No round of the search is complete, so there is nothing to split. Resume it first.")
    if (gaps := library.shortfalls()) and not (terms.accept_gaps and library.tasks):
        raise LimitReached(_gaps_message(gaps, library))
    await context.journal.record("finish", context.address, {"rounds": library.rounds})
    for gap in gaps:
        context.progress.warn(f"The split has a gap. {gap}")
    return library


async def _search_in_rounds(
    context: Context, config: Discover, terms: SearchTerms, sources: Sources, matcher: Matcher
) -> Library | None:
    """Plan, sweep, specify, arrange, match and split, in each round. Return the library after the last one."""
    data, library = DataFiles(sources), None
    sweeper, specifier = Sweeper(context, config, sources, data), Specifier(context, config, sources, data, matcher)
    while (gaps := await _next_round(context, terms, library)) is not None:
        number = library.rounds + 1 if library else 1
        address = context.address.at(round=number)
        context.progress.say(f"Round {number}: planning and searching")
        queries = await sweeper.plan(address, gaps, specifier.accepted)
        await specifier.specify(address, await sweeper.sweep(address, queries))
        arrangement = await Arranger(context, config, specifier.accepted).arrange()
        placed = place_tasks(specifier.accepted, arrangement, await matcher.match(specifier.accepted))
        tasks, split_gaps = split(placed, terms.unseen_fraction, context.project.seed)
        library = Library(
            topic=config.topic,
            rounds=number,
            unseen_fraction=terms.unseen_fraction,
            directions=arrangement.directions,
            tasks=tasks,
            rejected=tuple(specifier.rejected),
            waiting=len(specifier.waiting),
            quotes_refused=specifier.quotes_refused,
            captures={place: capture.file for place, capture in sources.captures.items()},
            skipped=dict(sources.skipped),
            gaps=split_gaps,
            coverage_gaps=arrangement.coverage_gaps,
        )
        await context.journal.record("library", address, {"library": context.journal.artifacts.put(readable(library))})
    return library


async def _next_round(context: Context, terms: SearchTerms, library: Library | None) -> list[str] | None:
    """Return the gaps for the next round to fill, or None to stop. A resumed round keeps its recorded gaps."""
    journal, done = context.journal, library.rounds if library else 0
    address = context.address.at(round=done + 1)
    if journal.replaying and done == journal.find("finish", context.address)["rounds"]:
        return None
    if context.finish and not journal.find("library", address):
        return None
    if begun := journal.find("round", address):
        return list(begun["gaps"])
    gaps = [*library.shortfalls(), *library.coverage_gaps] if library else []
    if library and (done >= terms.rounds or not (gaps or library.waiting)):
        return None
    await journal.record("round", address, {"gaps": [*gaps]})
    return gaps


def _gaps_message(gaps: list[str], library: Library) -> Notice:
    problem = "\n  ".join([f"The split has gaps after round {library.rounds}:", *gaps])
    more_rounds = Command("discover budget", THIS_RUN, rounds=str(library.rounds + 1))
    if library.tasks:
        split_again = Command("discover split", PROJECT, out=THIS_RUN)
        other = Notice(split_again, " takes a smaller --unseen-fraction, or --accept-gaps.")
    else:
        other = Notice(Command("discover status", THIS_RUN), " says what was skipped and rejected.")
    return Notice(f"{problem}\n", more_rounds, " and ", Command("discover"), " search further.\n", other)


async def _make_pools(context: Context, task: Task, register: Register, quotas: Quotas) -> Pools:
    """Split a task's cases into pools, and tell the user of repeated cases and small pools."""
    environment, address, before = context.environments.of(task), context.address.at(task=task.id), register.seen()
    pools, warnings = await split_task(context.project, environment, register, quotas)
    ids = {case.id for case in pools.practice + pools.gate}
    # An export has no driver to ask whether a case repeats one of these, so it needs their other names.
    names: JsonObject = {name: pool for name, pool in register.seen().items() if name not in before and name not in ids}
    if names:
        await context.journal.record("seen", address, {"cases": names})
    repeats = await register.repeats(environment)
    if (listed := len(repeats.cases)) != (distinct := len(repeats.names)):
        context.progress.say(
            f"{task.id}: {listed - distinct:,} of its {listed:,} cases repeat others, so {distinct:,} are used"
        )
    for pool, text in warnings.items():
        await context.warn(address if pool == "test" else context.address.at(gate=task.id), text)
    context.progress.advance()
    return pools


async def _record_code(context: Context, drivers: Mapping[str, Mapping[str, str]]) -> None:
    """Record the project's folder and its drivers' files. A replay needs the files if the folder is gone by then."""
    for driver, files in drivers.items():
        hashes: JsonObject = {path: context.journal.artifacts.put(text.encode()) for path, text in files.items()}
        event: JsonObject = {"driver": driver, "folder": str(context.environments.folder), "files": hashes}
        await context.journal.record("sources", context.address.at(driver=driver), event)

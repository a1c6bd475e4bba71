"""The search for tasks, in rounds: plan, sweep, specify and review, audit, arrange, match, split."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from trinity.adapters.environment import CatalogueTask
from trinity.config.tables import Discover
from trinity.core.concurrency import together
from trinity.core.data import readable
from trinity.core.errors import LimitReached
from trinity.core.model import Address
from trinity.core.notices import PROJECT, THIS_RUN, Command, Notice
from trinity.ledger.records.discovery import Library, LibraryTask, RejectedTask, Specification, Terms
from trinity.runtime.context import Context
from trinity.stages.discover.arrange import Arranger, CohortTask, source_groups, split
from trinity.stages.discover.matching import Matcher
from trinity.stages.discover.sources import Sources, open_sources
from trinity.stages.discover.specify import Specifier
from trinity.stages.discover.sweep import Lead, Sweeper, name_key, new_id


async def survey(context: Context, config: Discover, offers: Sequence[CatalogueTask]) -> Library:
    """Search for tasks and return the library. Raises LimitReached if the budget ends or the split has gaps."""
    terms = Terms.of(config, context.journal.find("orders", context.address))
    await context.journal.record("terms", context.address, terms.as_json())
    context.budget.stop_at(terms.turns, str(terms.spent("turns")))
    async with open_sources(context, config, terms) as sources:
        library = await Survey(context, config, terms, sources, offers).run()
    if library is None:
        raise LimitReached("No round of the search is complete, so there is nothing to split. Resume it first.")
    if (gaps := library.shortfalls()) and not (terms.accept_gaps and library.tasks):
        raise LimitReached(_gaps_message(gaps, library))
    await context.journal.record("finish", context.address, {"rounds": library.rounds})
    for gap in gaps:
        context.progress.warn(f"The split has a gap. {gap}")
    return library


def _gaps_message(gaps: list[str], library: Library) -> Notice:
    problem = "\n  ".join([f"The split has gaps after round {library.rounds}:", *gaps])
    more_rounds = Command("discover budget", THIS_RUN, rounds=str(library.rounds + 1))
    if library.tasks:
        split = Command("discover split", PROJECT, out=THIS_RUN)
        other = Notice(split, " takes a smaller --unseen-fraction, or --accept-gaps.")
    else:
        other = Notice(Command("discover status", THIS_RUN), " says what was skipped and rejected.")
    return Notice(f"{problem}\n", more_rounds, " and ", Command("discover"), " search further.\n", other)


class Survey:
    def __init__(
        self, context: Context, config: Discover, terms: Terms, sources: Sources, offers: Sequence[CatalogueTask]
    ) -> None:
        self._context, self._config, self._terms, self._sources = context, config, terms, sources
        self._sweeper, self._specifier = Sweeper(context, config, sources), Specifier(context, config, sources)
        self._matcher = Matcher(context, config, offers)
        self._ids = {task.id for task in context.project.tasks}
        self._accepted: list[tuple[Lead, Specification]] = []
        self._rejected: list[RejectedTask] = []
        self._waiting: list[Lead] = []

    async def run(self) -> Library | None:
        library, journal = None, self._context.journal
        while (gaps := await self._next_round(library)) is not None:
            number = library.rounds + 1 if library else 1
            scope = self._context.address.at(round=number)
            self._context.progress.say(f"Round {number}: planning and searching")
            queries = await self._sweeper.plan(scope, gaps, [task for _, task in self._accepted])
            await self._specify(scope, await self._sweeper.sweep(scope, queries))
            library = await self._library(number)
            await journal.record("library", scope, {"library": journal.artifacts.put(readable(library))})
        return library

    async def _next_round(self, library: Library | None) -> list[str] | None:
        """Return the gaps for the next round to fill, or None to stop. A resumed round keeps its recorded gaps."""
        context, journal, done = self._context, self._context.journal, library.rounds if library else 0
        scope = context.address.at(round=done + 1)
        if journal.replaying and done == journal.find("finish", context.address)["rounds"]:
            return None
        if context.finish and not journal.find("library", scope):
            return None
        if begun := journal.find("round", scope):
            return list(begun["gaps"])
        gaps = [*library.shortfalls(), *library.coverage_gaps] if library else []
        if library and (done >= self._terms.rounds or not (gaps or self._waiting)):
            return None
        await journal.record("round", scope, {"gaps": [*gaps]})
        return gaps

    async def _specify(self, scope: Address, found: list[Lead]) -> None:
        leads = _new_leads([*found, *self._waiting], (lead for lead, _ in self._accepted))
        leads, self._waiting = leads[: self._config.tasks_per_round], leads[self._config.tasks_per_round :]
        self._context.progress.begin("specify", len(leads))

        async def specify(lead: Lead, task_id: str) -> Specification | RejectedTask:
            work = partial(self._specifier.specify, scope, task_id, lead)
            result = await self._context.tracker.task(f"specify {task_id}", work)
            self._context.progress.advance()
            return result

        results = await together([specify(lead, self._new_id(lead)) for lead in leads])
        self._rejected += [each for each in results if isinstance(each, RejectedTask)]
        self._accepted += [pair for pair in zip(leads, results, strict=True) if isinstance(pair[1], Specification)]  # type: ignore[misc]

    def _new_id(self, lead: Lead) -> str:
        self._ids.add(task_id := new_id(lead.name, self._ids))
        return task_id

    async def _library(self, rounds: int) -> Library:
        tasks, fraction = [task for _, task in self._accepted], self._terms.unseen_fraction
        arranged = await Arranger(self._context, self._config, tasks).arrange()
        matches = await self._matcher.match(tasks)
        # Besides the models' links, group tasks that have the same name or the same family in a driver's catalogue.
        relatives = defaultdict(list)
        for task in tasks:
            relatives["name", name_key(task.name)].append(task.id)
            if offer := matches[task.id].offer:
                relatives["kin", offer.kin].append(task.id)
        groups = source_groups(matches, [*arranged.links, *relatives.values()])
        members = [
            CohortTask(
                task.id,
                arranged.direction_of[task.id],
                groups[task.id],
                vouched=arranged.audited and task.published and matches[task.id].status != "listed",
                runnable=matches[task.id].status == "runnable",
            )
            for task in tasks
        ]
        unseen, gaps = split(members, fraction, self._context.project.seed)
        placed = [
            {"direction": member.direction, "group": member.group, "audited": arranged.audited}
            | {"cohort": "unseen" if member.id in unseen else "train", **matches[member.id]._asdict()}
            for member in members
        ]
        return Library(
            topic=self._config.topic,
            rounds=rounds,
            unseen_fraction=fraction,
            directions=arranged.directions,
            tasks=tuple(
                LibraryTask.model_validate(dict(task) | more) for task, more in zip(tasks, placed, strict=True)
            ),
            rejected=tuple(self._rejected),
            waiting=len(self._waiting),
            quotes_refused=self._specifier.quotes_refused,
            captures={place: capture.file for place, capture in self._sources.captures.items()},
            skipped=dict(self._sources.skipped),
            gaps=gaps,
            coverage_gaps=arranged.coverage_gaps,
        )


def _new_leads(leads: list[Lead], known: Iterable[Lead]) -> list[Lead]:
    """Drop repeated leads. Two are the same task if they share a name, and either a document or a benchmark."""

    def keys(lead: Lead) -> set[tuple[str, str]]:
        return {(name_key(lead.name), origin) for origin in (lead.passage.source, name_key(lead.benchmark))}

    seen = {key for lead in known for key in keys(lead)}
    fresh = []
    for lead in leads:
        if not keys(lead) & seen:
            fresh.append(lead)
            seen |= keys(lead)
    return fresh

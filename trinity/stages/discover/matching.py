"""Matching each specified task to a driver. It is run by what the author wrote, or by a catalogue's entry."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trinity.adapters.check import check_tasks
from trinity.adapters.environment import CatalogueTask, Environments
from trinity.adapters.loading import installed_drivers
from trinity.config.tables import Discover
from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.core.data import digest
from trinity.core.errors import BadInput, TechnicalFailure
from trinity.core.prompts import render
from trinity.ledger.records.discovery import Specification, WrittenCode
from trinity.models.structured import choice_for_each
from trinity.runtime.context import Context
from trinity.stages.discover.documents.passages import packed
from trinity.stages.discover.names import name_key, words_of
from trinity.stages.discover.runnable import check_written, offer_of

_SHORTLIST, _AT_ONCE = 6, 40
_NONE = "none"


class DriverMatch(NamedTuple):
    """The fields of a LibraryTask that say whether and how it can be run."""

    status: str
    offer: CatalogueTask | None = None
    problem: str | None = None
    #: None where a catalogue's entry runs the task, even if the author wrote code for it.
    written: WrittenCode | None = None


def task_of(task_id: str, offer: CatalogueTask, config: Discover, **settings: Any) -> Task:
    """Return the task that runs a catalogue entry, with any further `settings`."""
    return Task(
        id=task_id,
        driver=offer.driver,
        options=offer.options,
        description=offer.description,
        group="origin" if offer.driver == "dataset" else None,
        action_budget=min(offer.action_budget, config.action_budget or offer.action_budget),
        **settings,
    )


class Matcher:
    def __init__(self, context: Context, config: Discover, offers: Sequence[CatalogueTask]) -> None:
        self._context, self._config, self._offers = context, config, offers
        #: Why each catalogue entry that was checked fails the check, or None if it passes.
        self._problems: dict[str, str | None] = {}
        self._picks: dict[str, CatalogueTask | None] = {}

    def offers_for(self, name: str) -> list[CatalogueTask]:
        """Return the catalogue entries of this name, and then those whose name holds it as whole words or is held."""
        own, same, related = f" {' '.join(words_of(name))} ", [], []
        for offer in self._offers:
            names = (offer.name, *offer.aliases)
            theirs = (f" {' '.join(words_of(each))} " for each in names)
            if name_key(name) in map(name_key, names):
                same.append(offer)
            # A small model picks the first of whatever it is shown.
            elif self._context.project.author_codes and any(own in each or each in own for each in theirs):
                related.append(offer)
        return [*same, *sorted(related, key=lambda offer: abs(len(offer.name) - len(name)))][:_SHORTLIST]

    async def match(self, tasks: Sequence[Specification]) -> dict[str, DriverMatch]:
        """Have the author pick a catalogue entry for each task with no working code of its own, and check the picks."""
        unwritten = [task for task in tasks if not (task.written and task.written.proof)]
        new = [task for task in unwritten if task.id not in self._picks and self.offers_for(task.name)]
        size = _AT_ONCE if self._context.project.author_codes else 1
        await together(map(self._choose, packed(new, lambda _: 1, size)))
        picks = [self._picks.get(task.id) for task in tasks]
        untried = {offer.key: offer for offer in picks if offer and offer.key not in self._problems}
        if trials := [task_of(key[:100], offer, self._config) for key, offer in untried.items()]:
            findings = await check_tasks(self._context.environments, trials)
            self._problems |= zip(untried, findings.values(), strict=True)
        # A task of the same family as a listed one is not run, since the two could end up in different cohorts.
        listed = {
            offer.kin: task.id
            for task in self._context.project.tasks
            for offer in self._offers
            if _is_same_task(task, offer)
        }
        taken: dict[str, str] = {}
        matches = {}
        for task, offer in zip(tasks, picks, strict=True):
            if offer is None and task.written:
                matches[task.id] = await self._as_written(task, task.written, taken)
            elif offer is None:
                matches[task.id] = DriverMatch("needs-driver")
            elif problem := self._problems[offer.key]:
                matches[task.id] = DriverMatch("fails-check", offer, problem)
            elif other := listed.get(offer.kin) or taken.get(offer.key):
                matches[task.id] = DriverMatch("listed", offer, f"it is run as {other}.")
            else:
                matches[task.id], taken[offer.key] = DriverMatch("runnable", offer), task.id
        return matches

    async def _as_written(self, task: Specification, written: WrittenCode, taken: dict[str, str]) -> DriverMatch:
        if written.lacks_package:  # The user may have installed it since.
            written = await check_written(self._context.environments, task.id, written)
        offer = offer_of(task.id, written, f"{task.claims['inputs'].text} {task.claims['outputs'].text}")
        if written.problem:
            return DriverMatch(
                "needs-driver" if written.lacks_package else "fails-check", None, written.problem, written
            )
        if (other := taken.setdefault(written.data or digest(offer.options), task.id)) != task.id:
            return DriverMatch("listed", offer, f"it is run as {other}.", written)
        return DriverMatch("runnable", offer, None, written)

    async def _choose(self, tasks: Sequence[Specification]) -> None:
        offers = {task.id: {offer.key: offer for offer in self.offers_for(task.name)} for task in tasks}
        prompt = render(__package__, "match", tasks=tasks, offers=offers, nothing=_NONE)
        # The address includes the prompt's hash, so the question is asked again if a driver is added later.
        address = self._context.address.at(found=tasks[0].id, match=digest(prompt)[:12])
        wanted = choice_for_each({task: [*own, _NONE] for task, own in offers.items()})
        answer = await self._context.authors.ask(address, "author", prompt, wanted) or {}
        self._picks |= {task: own.get(str(answer.get(task))) for task, own in offers.items()}


def _is_same_task(task: Task, offer: CatalogueTask) -> bool:
    return task.driver == offer.driver and all(task.options.get(name) == value for name, value in offer.options.items())


async def offers_of(
    environments: Environments, config: Discover
) -> tuple[list[CatalogueTask], dict[str, dict[str, str]]]:
    """Return the tasks in all the drivers' catalogues, and the source code of each driver that is a file."""
    offers, sources = [], {}
    for driver in installed_drivers() if config.drivers is None else config.drivers:
        try:
            catalogue = await environments.catalogue(driver)
        except TechnicalFailure as failure:
            raise BadInput(f"discover.drivers: {driver}: {failure}. Fix it, or list only the others.") from None
        if not catalogue.entries and config.drivers is not None:
            raise BadInput(f"discover.drivers: {driver} offers nothing. Give it a function catalogue().")
        offers += [CatalogueTask(driver=driver, **dict(entry)) for entry in catalogue.entries]
        sources[driver] = catalogue.sources
    return offers, sources

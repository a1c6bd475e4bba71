"""Matching each specified task to a driver. Options come from a driver's catalogue, never from a page."""

import difflib
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from trinity.adapters.check import check_tasks
from trinity.adapters.environment import CatalogueTask, Environments
from trinity.adapters.loading import installed_drivers
from trinity.config.tables import Discover
from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.core.data import digest
from trinity.core.errors import BadInput, TechnicalFailure
from trinity.core.prompts import render
from trinity.ledger.records.discovery import Specification
from trinity.models.structured import AuthorReply, chosen
from trinity.runtime.context import Context
from trinity.stages.discover.sweep import name_key

_SHORTLIST, _LEAST_SIMILARITY = 6, 0.6
_NONE = "none"


class DriverPick(AuthorReply):
    answer: Annotated[str, chosen("keys")]


class DriverMatch(NamedTuple):
    """The fields of a LibraryTask that say whether and how it can be run."""

    status: str
    offer: CatalogueTask | None = None
    problem: str | None = None


def task_of(task_id: str, offer: CatalogueTask, config: Discover, **settings: Any) -> Task:
    """Return the task that runs a catalogue entry, with any further `settings`."""
    return Task(
        id=task_id,
        driver=offer.driver,
        options=offer.options,
        description=offer.description,
        action_budget=min(offer.action_budget, config.action_budget or offer.action_budget),
        **settings,
    )


def _similarly_named(name: str, offers: Sequence[CatalogueTask], least: float) -> list[CatalogueTask]:
    """Return the catalogue tasks with a similar name, most similar first."""

    def similarity(offer: CatalogueTask) -> float:
        matchers = (
            difflib.SequenceMatcher(None, name_key(name), name_key(each)) for each in (offer.name, *offer.aliases)
        )
        return max(matcher.ratio() for matcher in matchers)

    scored = sorted(((similarity(offer), offer) for offer in offers), key=lambda pair: (-pair[0], len(pair[1].name)))
    return [offer for score, offer in scored[:_SHORTLIST] if score >= least]


class Matcher:
    def __init__(self, context: Context, config: Discover, offers: Sequence[CatalogueTask]) -> None:
        self._context, self._config, self._offers = context, config, offers
        #: Why each catalogue entry that was checked fails the check, or None if it passes.
        self._problems: dict[str, str | None] = {}

    async def match(self, tasks: Sequence[Specification]) -> dict[str, DriverMatch]:
        """Have the author pick a catalogue entry for each task, and check the picks. Return the matches by task."""
        picks = await together(map(self._choose, tasks))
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
            if offer is None:
                matches[task.id] = DriverMatch("needs-driver")
            elif problem := self._problems[offer.key]:
                matches[task.id] = DriverMatch("fails-check", offer, problem)
            elif other := listed.get(offer.kin) or taken.get(offer.key):
                matches[task.id] = DriverMatch("listed", offer, f"it is run as {other}.")
            else:
                matches[task.id], taken[offer.key] = DriverMatch("runnable", offer), task.id
        return matches

    async def _choose(self, task: Specification) -> CatalogueTask | None:
        """Ask the author to pick a catalogue task. A small model picks the first, so it sees only exact matches."""
        least = _LEAST_SIMILARITY if self._context.project.author_codes else 1
        if not (offers := {offer.key: offer for offer in _similarly_named(task.name, self._offers, least)}):
            return None
        prompt = render(__package__, "match", task=task, offers=offers, nothing=_NONE)
        # The address includes the prompt's hash, so the question is asked again if a driver is added later.
        address = self._context.address.at(found=task.id, match=digest(prompt)[:12])
        answer = await self._context.authors.ask(address, "author", prompt, DriverPick.within(keys=[*offers, _NONE]))
        return offers.get(answer.answer) if answer else None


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

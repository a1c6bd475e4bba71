"""The analyse stage: name the behaviours behind the lost episodes, and arrange them in a capability tree."""

import math
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Annotated, get_args

from trinity.config.project import Project
from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.core.data import interleave
from trinity.core.model import Address
from trinity.core.notices import Detail, PageSection
from trinity.core.prompts import render
from trinity.ledger.records.episodes import (
    Analysis,
    Behaviour,
    Capability,
    Episode,
    Exploration,
    Node,
    Review,
    Subject,
    own_prompt_of,
)
from trinity.models.structured import AuthorReply, Definition, choice_for_each, chosen, sized
from trinity.runtime.context import Context
from trinity.stages.evidence import Evidence, failures

CHARS_PER_TOKEN = 4
#: Under a scaled effort, each proposer and each round of reviews needs this many behaviours.
_BEHAVIOURS_PER_REQUEST = 6
_NAME_CHARS, _LEAST_QUOTE_CHARS, _MOST_OBJECTIONS, _ASSIGNED_AT_ONCE = 40, 200, 3, 40


@dataclass(frozen=True)
class Effort:
    """How much the analysis reads and asks, which depends on the protocol."""

    #: Without a tree, no behaviours are named either.
    builds_tree: bool = True
    #: How many characters of whole episodes the analyst and its reviewer read. With 0 they read short excerpts.
    whole_chars: int = 0
    #: Whether few behaviours get fewer proposers and reviews than the project's settings allow.
    scales: bool = False
    #: How many behaviours the author files under their capabilities in one request.
    assigned_at_once: int = 1


def fixed_effort(_project: Project) -> Effort:
    """Return the published effort, which runs every step in full."""
    return Effort()


def scaled_effort(project: Project) -> Effort:
    """Return an effort that skips what training would not read.

    A single task needs no tree, and its author names the ways of failing as it reads for its drafts.
    """
    return Effort(
        builds_tree=len(project.cohort("train")) > 1,
        whole_chars=project.authoring.reading_tokens * CHARS_PER_TOKEN // 8 if project.author_codes else 0,
        scales=True,
        assigned_at_once=_ASSIGNED_AT_ONCE if project.author_codes else 1,
    )


class Mistake(AuthorReply):
    step: Annotated[str, chosen("steps")]
    mistake: Annotated[str, sized(1, "chars")]


class Mistakes(AuthorReply):
    behaviours: Annotated[list[Mistake], sized(1, "most")]


class MistakesReview(AuthorReply):
    supported: Annotated[list[bool], sized("claims", "claims")]


class NamedCapabilities(AuthorReply):
    capabilities: Annotated[list[Definition], sized(1, "most")]


class Objections(AuthorReply):
    objections: Annotated[tuple[Annotated[str, sized(1, "chars")], ...], sized(0, _MOST_OBJECTIONS)]


async def analyse(effort: Effort, context: Context, exploration: Exploration) -> Analysis:
    """Find each task's behaviours, induce the capabilities that they show to be missing, and build the tree."""
    tasks = context.project.cohort("train")
    context.progress.begin("analyse", len(tasks) + 1)

    async def behaviours_of(task: Task) -> list[Behaviour]:
        episodes = interleave(exploration.of(task.id), exploration.logs_of(task.id))
        behaviours = await context.tracker.task(
            f"analyse {task.id}", partial(_find_behaviours, effort, context, task, episodes)
        )
        context.progress.advance()
        return behaviours

    found = [*chain(*await together(map(behaviours_of, tasks if effort.builds_tree else ())))]
    induction = Induction(context, effort, [each for each in found if each.accepted])
    await context.tracker.task("induce capabilities", induction.run)
    context.progress.advance()
    needs = {task.id: induction.needs_of(task.id) for task in tasks}
    return Analysis(
        behaviours=(*induction.behaviours, *(each for each in found if not each.accepted)),
        capabilities=tuple(each for each in induction.catalogue if any(each.key in keys for keys in needs.values())),
        nodes=build_tree(needs, {task.id: task.domain_name for task in tasks}),
        reviews=tuple(induction.reviews),
    )


async def _find_behaviours(effort: Effort, context: Context, task: Task, episodes: list[Episode]) -> list[Behaviour]:
    """Have an analyst name the behaviours behind a task's losses, and a reviewer check each against the steps."""
    if not (lost := failures(episodes)):
        return []
    project, address, whole = context.project, context.address.at(task=task.id), effort.whole_chars > 0
    limits = project.authoring
    own_prompt = own_prompt_of(project, task, episodes) if whole else None
    chars = effort.whole_chars or limits.evidence_chars
    evidence = Evidence(lost, chars, exact=whole, images=project.images_for("author"), prompt=own_prompt)
    shown = {"task": task, "own_prompt": own_prompt, "evidence": evidence.text, "limits": limits, "whole": whole}

    prompt = render(__package__, "analyse/behaviours", **shown)
    wanted = Mistakes.within(steps=evidence.quotes, chars=limits.text_chars, most=limits.behaviours)
    if (answer := await context.authors.ask(address, "author", prompt, wanted, images=evidence.images)) is None:
        await context.warn(address, f"The analyst gave no usable answer for {task.id}.")
        return []
    claims = [
        Behaviour(
            task=task.id, text=each.mistake, quote=evidence.quotes[each.step], lead_up=evidence.lead_up(each.step)
        )
        for each in answer.behaviours
    ]

    prompt = render(__package__, "analyse/review_behaviours", claims=claims, mistakes=answer.behaviours, **shown)
    images = evidence.images[: project.images_for("reviewer")] if whole else []
    review = await context.authors.ask(
        address, "reviewer", prompt, MistakesReview.within(claims=len(claims)), images=images
    )
    if review is None:
        await context.warn(address, f"The reviewer gave no usable answer for {task.id}.")
        return claims
    return [claim.model_copy(update={"accepted": ok}) for claim, ok in zip(claims, review.supported, strict=True)]


class Induction:
    """Turns behaviours into a catalogue of capabilities, and assigns each behaviour to one of them."""

    def __init__(self, context: Context, effort: Effort, behaviours: list[Behaviour]) -> None:
        self._context, self._effort, self._limits = context, effort, context.project.authoring
        self.behaviours = behaviours
        self.catalogue: list[Capability] = []
        self.reviews: list[Review] = []

    def needs_of(self, task_id: str) -> set[str]:
        return {each.capability for each in self.behaviours if each.task == task_id and each.capability}

    async def run(self) -> None:
        """Propose a catalogue and assign the behaviours. Then review and revise both, until no reviewer objects."""
        context, proposers, rounds = self._context, self._limits.proposers, self._limits.review_rounds
        if not self.behaviours:
            return
        if self._effort.scales:
            requests = math.ceil(len(self.behaviours) / _BEHAVIOURS_PER_REQUEST)
            proposers, rounds = min(proposers, requests), min(rounds, requests - 1)
        self.catalogue = await self._propose(proposers)
        if not self.catalogue:
            await context.warn(context.address, "The author named no capabilities, so all tasks train at the root.")
            return
        await self._assign(1, objections=())
        for number in range(1, rounds + 1):
            latest = await together(self._review(number, subject) for subject in get_args(Subject))
            self.reviews += latest
            if number == rounds or not any(review.objections for review in latest):
                await self._warn_of_open_objections(latest)
                break
            await self._revise(number + 1, {review.subject: review.objections or () for review in latest})
        if count := sum(each.capability is None for each in self.behaviours):
            await context.warn(context.address.at(step="assign"), f"The author gave {count} behaviours no capability.")

    async def _propose(self, proposers: int) -> list[Capability]:
        """Have several proposers offer a catalogue each, and a judge merge them."""

        async def offer(number: int) -> list[Capability]:
            # Each reads the behaviours in another order and from another angle, so that the offers differ.
            first = number * len(self.behaviours) // proposers
            address = self._context.address.at(step="induce", proposer=number + 1)
            rotated = self.behaviours[first:] + self.behaviours[:first]
            return await self._ask_for_catalogue(address, "propose", behaviours=rotated, angle=number)

        offers = [each for each in await together(map(offer, range(proposers))) if each]
        if len(offers) < 2:
            return offers[0] if offers else []
        address = self._context.address.at(step="judge")
        return await self._ask_for_catalogue(address, "judge", offers=offers, objections=[]) or offers[0]

    async def _revise(self, number: int, objections: Mapping[Subject, Sequence[str]]) -> None:
        address, every = self._context.address.at(step="judge", round=number), [*chain(*objections.values())]
        revised = await self._ask_for_catalogue(address, "judge", offers=[self.catalogue], objections=every)
        self.catalogue = revised or self.catalogue
        await self._assign(number, objections["assignments"])

    async def _ask_for_catalogue(self, address: Address, template: str, **values: object) -> list[Capability]:
        most = min(self._limits.capabilities, len(self.behaviours))
        wanted = NamedCapabilities.within(most=most, name_chars=_NAME_CHARS, chars=self._limits.text_chars)
        prompt = self._prompt(template, most=most, name_chars=_NAME_CHARS, **values)
        answer = await self._context.authors.ask(address, "author", prompt, wanted)
        catalogue: dict[str, Capability] = {}
        for each in answer.capabilities if answer else ():
            key = "-".join(re.findall(r"[^\W_]+", each.name.lower())) or "unnamed"
            catalogue.setdefault(key, Capability(key=key, definition=each.definition))
        return [*catalogue.values()]

    async def _assign(self, number: int, objections: Sequence[str]) -> None:
        """Give each behaviour exactly one capability, or none if the author's answer is unusable."""
        keys, size = [each.key for each in self.catalogue], self._effort.assigned_at_once

        async def assigned(first: int) -> list[Behaviour]:
            own = self.behaviours[first : first + size]
            if len(keys) == 1:
                return [each.model_copy(update={"capability": keys[0]}) for each in own]
            fields = {"capability" if len(own) == 1 else f"mistake {n}": each for n, each in enumerate(own, 1)}
            address = self._context.address.at(step="assign", round=number, behaviour=first + 1)
            prompt = self._prompt("assign", fields=fields, objections=objections)
            answer = await self._context.authors.ask(
                address, "author", prompt, choice_for_each(dict.fromkeys(fields, keys))
            )
            return [each.model_copy(update={"capability": answer and answer[name]}) for name, each in fields.items()]

        self.behaviours = [*chain(*await together(map(assigned, range(0, len(self.behaviours), size))))]

    async def _review(self, number: int, subject: Subject) -> Review:
        address = self._context.address.at(review=subject, round=number)
        prompt = self._prompt("review_catalogue", subject=subject, most=_MOST_OBJECTIONS)
        wanted = Objections.within(chars=self._limits.text_chars)
        answer = await self._context.authors.ask(address, "reviewer", prompt, wanted)
        return Review(round=number, subject=subject, objections=answer.objections if answer else None)

    async def _warn_of_open_objections(self, reviews: list[Review]) -> None:
        if doubted := [review.subject for review in reviews if review.objections != ()]:
            objections = Detail(
                "folder",
                f"The capability tree was frozen with objections open in these reviews: {', '.join(doubted)}. "
                "See `reviews` in analyse/capability-tree.json.",
                otherwise="A reviewing model still had objections to the capability tree. That does not touch the "
                "test's result.",
            )
            await self._context.warn(self._context.address.at(step="review"), objections, PageSection("tree"))

    def _prompt(self, template: str, **values: object) -> str:
        quote_chars = max(self._limits.evidence_chars // len(self.behaviours), _LEAST_QUOTE_CHARS)
        state = {"behaviours": self.behaviours, "catalogue": self.catalogue, "limits": self._limits}
        return render(__package__, f"analyse/{template}", quote_chars=quote_chars, **state | values)


def build_tree(needs: Mapping[str, Set[str]], domains: Mapping[str, str]) -> tuple[Node, ...]:
    """Return the capability tree's nodes, parents first, given each task's capabilities and domain.

    Each task's capabilities, the most widely needed first, are a path from the root. The paths form a trie.
    """

    def rank(capability: str) -> tuple[int, int, str]:
        tasks = [task for task in needs if capability in needs[task]]
        return -len({domains[task] for task in tasks}), -len(tasks), capability

    paths = {task: ("root", *sorted(needs[task], key=rank)) for task in sorted(needs)}
    prefixes = {path[:length] for path in paths.values() for length in range(1, len(path) + 1)}
    nodes = []
    for prefix in sorted(prefixes):
        through = tuple(task for task, path in paths.items() if path[: len(prefix)] == prefix)
        ending = tuple(task for task in through if paths[task] == prefix)
        parent = ">".join(prefix[:-1]) or None
        nodes.append(Node(id=">".join(prefix), parent=parent, tasks=through if parent else ending, ending=ending))
    return tuple(nodes)

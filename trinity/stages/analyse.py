"""From explored episodes to a frozen capability tree."""

import math
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Annotated, get_args

from trinity.config.project import Project
from trinity.config.tables import Authoring
from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.core.data import Record
from trinity.core.grouping import interleave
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
from trinity.models.structured import AuthorReply, Definition, chosen, sized
from trinity.runtime.context import Context
from trinity.stages.evidence import Evidence, failures


@dataclass(frozen=True)
class Effort:
    limits: Authoring
    #: Is there any reader for the behaviours, and any use for a tree?
    names_behaviours: bool = True
    builds_tree: bool = True
    #: The analyst and the reviewer read the agent's prompt and tools, and this much of whole episodes. 0: excerpts.
    whole_chars: int = 0
    scales: bool = False

    def proposers(self, behaviours: int) -> int:
        wanted = math.ceil(behaviours / _BEHAVIOURS_A_REQUEST) if self.scales else math.inf
        return int(min(self.limits.proposers, wanted))

    def review_rounds(self, behaviours: int) -> int:
        wanted = (behaviours - 1) // _BEHAVIOURS_A_REQUEST if self.scales else math.inf
        return int(min(self.limits.review_rounds, wanted))


Capabilities = list[Capability]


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


#: Under a scaled effort, each proposer and each round of reviews needs this many behaviours.
_BEHAVIOURS_A_REQUEST = 6
CHARS_PER_TOKEN = 4


def fixed_effort(project: Project) -> Effort:
    return Effort(project.authoring)


def scaled_effort(project: Project) -> Effort:
    """A single task needs no tree, and then only an author that writes its own changes reads the behaviours."""
    several, limits = len(project.cohort("train")) > 1, project.authoring
    return Effort(
        limits,
        names_behaviours=several or (project.author_codes and project.training.proposer is None),
        builds_tree=several,
        whole_chars=limits.reading_tokens * CHARS_PER_TOKEN // 2 * project.author_codes,
        scales=True,
    )


_LEAST_QUOTE_CHARS = 200


class Mistake(AuthorReply):
    step: Annotated[str, chosen("steps")]
    mistake: Annotated[str, sized(1, "chars")]


class Mistakes(AuthorReply):
    behaviours: Annotated[list[Mistake], sized(1, "most")]


class MistakesReview(AuthorReply):
    supported: Annotated[list[bool], sized("claims", "claims")]


async def find_behaviours(effort: Effort, context: Context, task: Task, episodes: list[Episode]) -> list[Behaviour]:
    if not (lost := failures(episodes)):
        return []
    limits, address = context.project.authoring, context.address.at(task=task.id)
    whole, images = effort.whole_chars, context.project.images_for("author")
    evidence = Evidence(lost, whole or limits.evidence_chars, exact=bool(whole), images=images)
    own_prompt = own_prompt_of(context.project, task, episodes) if whole else None
    answer = await context.authors.ask(
        address,
        "author",
        render(__package__, "analyse/analyst", task=task, own_prompt=own_prompt, evidence=evidence.text, limits=limits),
        Mistakes.within(steps=evidence.quotes, chars=limits.text_chars, most=limits.behaviours),
        images=evidence.images,
    )
    if answer is None:
        await context.warn(address, f"The analyst gave no usable answer for {task.id}.")
        return []
    claims = [
        Behaviour(
            task=task.id,
            text=item.mistake,
            quote=evidence.quotes[item.step],
            lead_up=evidence.lead_up(item.step),
        )
        for item in answer.behaviours
    ]
    prompt = (
        render(
            __package__,
            "analyse/reviewer_whole",
            own_prompt=own_prompt,
            evidence=evidence.text,
            claims=answer.behaviours,
        )
        if whole
        else render(__package__, "analyse/reviewer", claims=claims, chars=limits.evidence_chars)
    )
    shown = evidence.images[: context.project.images_for("reviewer")] if whole else []
    review = await context.authors.ask(
        address, "reviewer", prompt, MistakesReview.within(claims=len(claims)), images=shown
    )
    if review is None:
        await context.warn(address, f"The reviewer gave no usable answer for {task.id}.")
    verdicts = review.supported if review else [False] * len(claims)
    return [claim.model_copy(update={"accepted": verdict}) for claim, verdict in zip(claims, verdicts, strict=True)]


def quoted(behaviours: list[Behaviour], chars: int) -> list[tuple[Behaviour, str]]:
    """Pair each behaviour with its quoted steps, clipped to about `chars` characters in total."""
    return [(each, each.steps(max(chars // len(behaviours), _LEAST_QUOTE_CHARS))) for each in behaviours]


_MOST_OBJECTIONS = 3


class Objections(AuthorReply):
    objections: Annotated[tuple[Annotated[str, sized(1, "chars")], ...], sized(0, _MOST_OBJECTIONS)]


class Induction(Record):
    catalogue: Sequence[Capability] = ()
    behaviours: Sequence[Behaviour] = ()
    reviews: Sequence[Review] = ()


async def induce(effort: Effort, context: Context, behaviours: list[Behaviour]) -> Induction:
    if not behaviours or not effort.builds_tree:
        return Induction(behaviours=behaviours)
    if not (catalogue := await propose(context, behaviours, effort.proposers(len(behaviours)))):
        await context.warn(context.address, "The author named no capabilities, so all tasks train at the root.")
        return Induction(behaviours=behaviours)
    behaviours = await _assign_all(context, 1, behaviours, catalogue, [])
    rounds, reviews = effort.review_rounds(len(behaviours)), []
    for number in range(1, rounds + 1):
        work = (_review(context, number, subject, behaviours, catalogue) for subject in get_args(Subject))
        reviews += (latest := await together(work))
        objections = [text for review in latest for text in review.objections or ()]
        if number == rounds or not objections:
            await _warn_of_open_objections(context, latest)
            break
        address = context.address.at(step="judge", round=number + 1)
        catalogue = await judge(context, address, behaviours, [catalogue], objections) or catalogue
        misplaced = [text for review in latest if review.subject == "assignments" for text in review.objections or ()]
        behaviours = await _assign_all(context, number + 1, behaviours, catalogue, misplaced)
    if lost := sum(behaviour.capability is None for behaviour in behaviours):
        await context.warn(context.address.at(step="assign"), f"The author gave {lost} behaviours no capability.")
    return Induction(catalogue=catalogue, behaviours=behaviours, reviews=reviews)


async def _assign_all(
    context: Context, number: int, behaviours: list[Behaviour], catalogue: Capabilities, objections: list[str]
) -> list[Behaviour]:
    address = context.address.at(step="assign", round=number)
    return await together(
        assign(context, address.at(behaviour=place), behaviour, catalogue, objections)
        for place, behaviour in enumerate(behaviours, 1)
    )


async def _review(
    context: Context, number: int, subject: Subject, behaviours: list[Behaviour], catalogue: Capabilities
) -> Review:
    limits = context.project.authoring
    steps = quoted(behaviours, limits.evidence_chars)
    answer = await context.authors.ask(
        context.address.at(review=subject, round=number),
        "reviewer",
        render(__package__, "analyse/review", subject=subject, catalogue=catalogue, quoted=steps, limits=limits),
        Objections.within(chars=limits.text_chars),
    )
    return Review(round=number, subject=subject, objections=answer.objections if answer else None)


async def _warn_of_open_objections(context: Context, reviews: list[Review]) -> None:
    if doubted := [review.subject for review in reviews if review.objections != ()]:
        objections = Detail(
            "folder",
            f"The capability tree was frozen with objections open in these reviews: {', '.join(doubted)}. "
            "See `reviews` in analyse/capability-tree.json.",
            otherwise="A reviewing model still had objections to the capability tree. That does not touch the test's "
            "result.",
        )
        await context.warn(context.address.at(step="review"), objections, PageSection("tree"))


_NAME_CHARS = 40


class NamedCapabilities(AuthorReply):
    capabilities: Annotated[list[Definition], sized(1, "most")]


class Assignment(AuthorReply):
    capability: Annotated[str, chosen("keys")]


async def propose(context: Context, behaviours: list[Behaviour], count: int) -> Capabilities:
    """Have `count` proposers name capabilities, each from its own order and angle, and a judge merge the lists."""
    offers = await together(_offer(context, number, count, behaviours) for number in range(count))
    offers = [offer for offer in offers if offer]
    if len(offers) < 2:
        return offers[0] if offers else []
    return await judge(context, context.address.at(step="judge"), behaviours, offers, []) or offers[0]


async def _offer(context: Context, number: int, count: int, behaviours: list[Behaviour]) -> Capabilities:
    first = number * len(behaviours) // count
    address = context.address.at(step="induce", proposer=number + 1)
    return await _ask(context, address, "induce", behaviours[first:] + behaviours[:first], angle=number)


async def judge(
    context: Context, address: Address, behaviours: list[Behaviour], offers: list[Capabilities], objections: list[str]
) -> Capabilities:
    steps = quoted(behaviours, context.project.authoring.evidence_chars)
    return await _ask(context, address, "judge", behaviours, quoted=steps, offers=offers, objections=objections)


async def _ask(
    context: Context, address: Address, template: str, behaviours: list[Behaviour], **values: object
) -> Capabilities:
    limits = context.project.authoring
    most = min(limits.capabilities, len(behaviours))
    answer = await context.authors.ask(
        address,
        "author",
        render(
            __package__, f"analyse/{template}", behaviours=behaviours, limits=limits, name_chars=_NAME_CHARS, **values
        ),
        NamedCapabilities.within(most=most, name_chars=_NAME_CHARS, chars=limits.text_chars),
    )
    catalogue: dict[str, Capability] = {}
    for item in answer.capabilities if answer else ():
        key = "-".join(re.findall(r"[^\W_]+", item.name.lower())) or "unnamed"
        catalogue.setdefault(key, Capability(key=key, definition=item.definition))
    return list(catalogue.values())


async def assign(
    context: Context, address: Address, behaviour: Behaviour, catalogue: Capabilities, objections: list[str]
) -> Behaviour:
    """Give the behaviour exactly one capability. Without a usable answer it has none."""
    if len(catalogue) == 1:
        return behaviour.model_copy(update={"capability": catalogue[0].key})
    answer = await context.authors.ask(
        address,
        "author",
        render(__package__, "analyse/assign", behaviour=behaviour, catalogue=catalogue, objections=objections),
        Assignment.within(keys=[capability.key for capability in catalogue]),
    )
    return behaviour.model_copy(update={"capability": answer and answer.capability})


ROOT = "root"


def build_tree(needs: Mapping[str, Set[str]], domains: Mapping[str, str]) -> tuple[Node, ...]:
    """Build the tree from each task's capabilities and domain, and return its nodes with parents first."""

    def rank(capability: str) -> tuple[int, int, str]:
        tasks = [task for task in needs if capability in needs[task]]
        return -len({domains[task] for task in tasks}), -len(tasks), capability

    paths = {task: (ROOT, *sorted(needs[task], key=rank)) for task in sorted(needs)}
    prefixes = {path[:length] for path in paths.values() for length in range(1, len(path) + 1)}
    nodes = []
    for prefix in sorted(prefixes):
        through = tuple(task for task, path in paths.items() if path[: len(prefix)] == prefix)
        ending = tuple(task for task in through if paths[task] == prefix)
        parent = ">".join(prefix[:-1]) or None
        nodes.append(Node(id=">".join(prefix), parent=parent, tasks=through if parent else ending, ending=ending))
    return tuple(nodes)

"""Capability induction: propose, judge, assign, and review until no reviewer objects or the rounds are spent."""

from collections.abc import Sequence
from typing import Annotated, get_args

from trinity.core.concurrency import together
from trinity.core.data import Record
from trinity.core.prompts import render
from trinity.core.replies import AuthorReply, sized
from trinity.ledger.records.analysis import Behaviour, Capability, Review, Subject
from trinity.runtime.context import Context
from trinity.stages.analyse.behaviours import quoted
from trinity.stages.analyse.capabilities import Capabilities, assign, judge, propose
from trinity.stages.analyse.effort import Effort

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
        render(__package__, "review", subject=subject, catalogue=catalogue, quoted=steps, limits=limits),
        Objections.within(chars=limits.text_chars),
    )
    return Review(round=number, subject=subject, objections=answer.objections if answer else None)


async def _warn_of_open_objections(context: Context, reviews: list[Review]) -> None:
    if doubted := [review.subject for review in reviews if review.objections != ()]:
        await context.warn(
            context.address.at(step="review"),
            f"The capability tree was frozen with objections open in these reviews: {', '.join(doubted)}. "
            "See `reviews` in analyse/capability-tree.json.",
        )

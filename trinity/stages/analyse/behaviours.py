"""An analyst names the behaviours behind a task's failures, and a reviewer checks each against its quote."""

from trinity.config.project import Task
from trinity.core.data import Record
from trinity.core.prompts import render
from trinity.core.schemas import list_of, object_of, text_of
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.stages.evidence import Evidence, Quote, failures


class Behaviour(Record):
    task: str
    text: str
    quote: Quote
    #: By the reviewer.
    accepted: bool
    capability: str | None = None


async def find_behaviours(context: Context, task: Task, episodes: list[Episode]) -> list[Behaviour]:
    if not (lost := failures(episodes)):
        return []
    limits, address = context.project.authoring, context.address.at(task=task.id)
    evidence = Evidence(lost, limits.evidence_chars, images=context.project.images_for("author"))
    finding = object_of(step=evidence.reference(), mistake=text_of(limits.text_chars))
    answer = await context.authors.ask(
        address,
        "author",
        render(__package__, "analyst", task=task, evidence=evidence.text, limits=limits),
        object_of(behaviours=list_of(finding, 1, limits.behaviours)),
        images=evidence.images,
    )
    if answer is None:
        await context.warn(address, f"The analyst gave no usable answer for {task.id}.")
        return []
    claims = [(item["mistake"], evidence.quotes[item["step"]]) for item in answer["behaviours"]]
    review = await context.authors.ask(
        address,
        "reviewer",
        render(__package__, "reviewer", claims=claims),
        object_of(supported=list_of({"type": "boolean"}, len(claims), len(claims))),
    )
    if review is None:
        await context.warn(address, f"The reviewer gave no usable answer for {task.id}.")
    verdicts = review["supported"] if review else [False] * len(claims)
    return [
        Behaviour(task=task.id, text=text, quote=quote, accepted=accepted)
        for (text, quote), accepted in zip(claims, verdicts, strict=True)
    ]

"""An analyst names the behaviours behind a task's failures, and a reviewer checks each against its quote."""

from trinity.config.task import Task
from trinity.core.data import Record
from trinity.core.prompts import render
from trinity.core.schemas import list_of, object_of, text_of
from trinity.core.text import clip
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.stages.evidence import Evidence, Quote, failures

_LEAST_QUOTE_CHARS = 200


class Behaviour(Record):
    task: str
    text: str
    quote: Quote
    #: Steps before the quoted one, without which a habit cannot be seen.
    lead_up: tuple[str, ...] = ()
    #: By the reviewer.
    accepted: bool = False
    capability: str | None = None

    def steps(self, chars: int) -> str:
        return clip(" Then: ".join([*self.lead_up, self.quote.text]), chars)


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
    claims = [
        Behaviour(
            task=task.id,
            text=item["mistake"],
            quote=evidence.quotes[item["step"]],
            lead_up=evidence.lead_up(item["step"]),
        )
        for item in answer["behaviours"]
    ]
    review = await context.authors.ask(
        address,
        "reviewer",
        render(__package__, "reviewer", claims=claims, chars=limits.evidence_chars),
        object_of(supported=list_of({"type": "boolean"}, len(claims), len(claims))),
    )
    if review is None:
        await context.warn(address, f"The reviewer gave no usable answer for {task.id}.")
    verdicts = review["supported"] if review else [False] * len(claims)
    return [claim.model_copy(update={"accepted": verdict}) for claim, verdict in zip(claims, verdicts, strict=True)]


def quoted(behaviours: list[Behaviour], chars: int) -> list[tuple[Behaviour, str]]:
    """Each with its steps, in about `chars` characters for all."""
    return [(each, each.steps(max(chars // len(behaviours), _LEAST_QUOTE_CHARS))) for each in behaviours]

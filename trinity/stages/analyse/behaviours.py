"""An analyst names the behaviours behind a task's failures, and a reviewer checks each against its quote."""

from typing import Annotated

from trinity.config.task import Task
from trinity.core.prompts import render
from trinity.core.replies import AuthorReply, chosen, sized
from trinity.ledger.records.analysis import Behaviour
from trinity.ledger.records.episodes import Episode, own_prompt_of
from trinity.runtime.context import Context
from trinity.stages.analyse.effort import Effort
from trinity.stages.evidence import Evidence, failures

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
        render(__package__, "analyst", task=task, own_prompt=own_prompt, evidence=evidence.text, limits=limits),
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
        render(__package__, "reviewer_whole", own_prompt=own_prompt, evidence=evidence.text, claims=answer.behaviours)
        if whole
        else render(__package__, "reviewer", claims=claims, chars=limits.evidence_chars)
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

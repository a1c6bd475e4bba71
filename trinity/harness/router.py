"""The router asks a model to pick a harness for a task. The model sees no capability label and no test outcome."""

import string
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Literal

from pydantic import Field

from trinity.config.tables import Authoring
from trinity.core.data import JsonObject, Record
from trinity.core.driver import Observation
from trinity.core.prompts import render
from trinity.core.text import clip, likeness
from trinity.harness.module import BARE, Harness
from trinity.harness.runner import ModuleFault, running
from trinity.models.structured import AuthorReply, ReplyFormat, chosen, sized
from trinity.sandbox.cells import Sandbox

_MAX_RECORDS, _MAX_OFFERS, _REASON_CHARS = 10, 20, 300
#: A harness is not offered if its success in practice is this far behind the best, over at least this many episodes.
_CLEAR_LEAD, _MIN_EPISODES = 0.55, 4


class Candidate(Record):
    name: str
    harness: Harness


NONE = Candidate(name=BARE, harness=Harness())


def named_candidates(harnesses: Sequence[Harness]) -> tuple[Candidate, ...]:
    """Name each harness by its parts, and by its hash too where that is ambiguous."""
    labels = [harness.label for harness in harnesses]
    return tuple(
        Candidate(name=each.label if labels.count(each.label) == 1 else f"{each.label} {each.id}", harness=each)
        for each in harnesses
    )


class PastRecord(Record):
    """How a harness did on a task, outside the test."""

    task: str
    #: One of the task's first observations.
    opening: str
    harness: str
    #: For a task with graded scores, this is the sum of the grades.
    wins: int | float
    episodes: int
    cost: float


class Routing(Record):
    """Everything that the router may know. No test case has a part in it."""

    version: Literal[1] = 1
    candidates: tuple[Candidate, ...]
    records: tuple[PastRecord, ...]
    #: By task: the hash of the harness that a search chose for it. The router is asked only about other tasks.
    settled: dict[str, str] = Field(default_factory=dict, exclude_if=lambda choices: not choices)

    def settled_for(self, task: str) -> Candidate | None:
        return next((each for each in self.candidates if each.harness.id == self.settled.get(task)), None)


class PublicTask(Record):
    """What the router may see of a task."""

    id: str
    description: str
    #: The first observations of a few practice instances, each with its action schema.
    openings: tuple[tuple[Observation, JsonObject], ...]

    @property
    def opening(self) -> str:
        return self.openings[0][0].text if self.openings else ""

    @property
    def images(self) -> list[bytes]:
        return [image for observation, _ in self.openings for image in observation.images]


class Offer(Record):
    """A candidate as it is shown to the router."""

    candidate: Candidate
    #: What its modules say about the task's openings.
    remarks: tuple[str, ...]
    records: tuple[PastRecord, ...]


class Choice(Record):
    candidate: Candidate
    #: Whether the router's answer was unusable, so that the bare agent is used.
    fallback: bool = False
    #: Why, in the router's words if it was asked, and what it was shown. Both are empty where training has chosen.
    reason: str = ""
    offers: tuple[Offer, ...] = ()


class RouterSettings(Record):
    """How a run asks its router. An export keeps them, and asks in the same way."""

    max_tokens: int = Authoring().max_tokens
    #: How much of a task's first observation is shown.
    opening_chars: int = Authoring().evidence_chars // 4
    #: Whether to leave out the candidates that clearly lost in practice.
    prunes: bool = True


class HarnessPick(AuthorReply):
    harness: Annotated[str, chosen("letters")]
    reason: Annotated[str, sized(0, _REASON_CHARS)] = ""


#: Sends a prompt and images to a model, as for an author, and returns its answer or None.
AskRouter = Callable[[str, ReplyFormat[HarnessPick], Sequence[bytes]], Awaitable[HarnessPick | None]]


async def choose(
    task: PublicTask, routing: Routing, settings: RouterSettings, sandbox: Sandbox, ask: AskRouter, most_images: int = 0
) -> Choice:
    """Choose a harness for the task. The model is asked only if training has not settled it, and there is a choice."""
    if settled := routing.settled_for(task.id):
        return Choice(candidate=settled)
    if len(routing.candidates) == 1:
        return Choice(candidate=routing.candidates[0])
    records, similar = routing.records, similar_records(task, routing.records)
    offers = [
        Offer(
            candidate=candidate,
            remarks=await _remarks(candidate.harness, task, sandbox),
            records=tuple(record for record in similar if record.harness == candidate.harness.id),
        )
        for candidate in routing.candidates
    ]
    left = contenders(task.id, routing.candidates, records) if settings.prunes else routing.candidates
    if len(left) == 1:
        reason = "Every other harness did clearly worse in practice, so the router was not asked."
        return Choice(candidate=left[0], reason=reason, offers=tuple(_ranked(task, offers)))
    # The offers get letters, because a small model picks whichever name is shortest.
    shown = _ranked(task, [each for each in offers if each.candidate in left])
    lettered, images = dict(zip(string.ascii_uppercase, shown, strict=False)), task.images[:most_images]
    opening = clip(task.opening, settings.opening_chars)
    prompt = render(__package__, "route", task=task, opening=opening, images=len(images), offers=lettered)
    if (answer := await ask(prompt, HarnessPick.within(letters=lettered), images)) is None:
        return Choice(candidate=NONE, fallback=True, reason="The router gave no usable choice.", offers=tuple(shown))
    return Choice(candidate=lettered[answer.harness].candidate, reason=answer.reason, offers=tuple(shown))


def contenders(task: str, candidates: Sequence[Candidate], records: Sequence[PastRecord]) -> list[Candidate]:
    """Drop the candidates that clearly lost in practice on this task. One with no record counts as bare."""
    own = [record for record in records if record.task == task and record.episodes >= _MIN_EPISODES]
    known = {record.harness: record.wins / record.episodes for record in own}
    rates = [known.get(each.harness.id, known.get(BARE)) for each in candidates]
    best = max(filter(None, rates), default=0)
    return [each for each, rate in zip(candidates, rates, strict=True) if rate is None or best - rate < _CLEAR_LEAD]


def similar_records(task: PublicTask, records: Sequence[PastRecord]) -> list[PastRecord]:
    """Return the task's own records, and then those of other tasks whose openings are most like its own."""
    own, others = ([each for each in records if (each.task == task.id) == is_own] for is_own in (True, False))
    return own + sorted(others, key=lambda record: -likeness(task.opening, record.opening))[:_MAX_RECORDS]


def _ranked(task: PublicTask, offers: Sequence[Offer]) -> list[Offer]:
    """Rank by practice success on this task, then by how often the modules give notes. Bare is always kept."""

    def own_rate(offer: Offer) -> float | None:
        return next((record.wins / record.episodes for record in offer.records if record.task == task.id), None)

    bare = next((offer for offer in offers if offer.candidate.harness.is_bare), None)
    baseline = own_rate(bare) if bare else None

    def evidence(offer: Offer) -> tuple[float, int, bool]:
        rate = own_rate(offer)
        # A tie goes to the bare agent on a practised task, and to the modules on a new one, as they may help later.
        return (baseline or 0) if rate is None else rate, len(offer.remarks), (offer is bare) == (baseline is not None)

    best = sorted(offers, key=evidence, reverse=True)
    return [offer for rank, offer in enumerate(best) if rank < _MAX_OFFERS or offer is bare]


async def _remarks(harness: Harness, task: PublicTask, sandbox: Sandbox) -> tuple[str, ...]:
    """Return what the harness says about the task's openings, or nothing if a module crashes on one."""
    said = []
    for observation, schema in task.openings:
        async with running(harness, sandbox) as runner:
            try:
                notes = await runner.begin_step(observation, schema)
            except ModuleFault:
                return ()
        said += [clip(" ".join(note.text for note in notes), 200)] if notes else []
    return tuple(said)

"""The coordinator: turn by turn, a choice of who goes next, as Thinker, Worker or Verifier."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from trinity.core.data import Record
from trinity.core.model import Reply
from trinity.core.prompts import render
from trinity.core.schemas import object_of, text_of
from trinity.core.text import clip
from trinity.teams.crew import Crew, TeamRole

_REQUEST_CHARS, _TURN_CHARS = 2000, 300

#: For each part that is open, who may take it. A Worker with nobody to take it lets the answer stand.
MoveOptions = dict[TeamRole, list[str]]


class Move(Record):
    part: TeamRole
    #: None ends the exchange.
    member: str | None


#: Takes the transcript, the options and the number of the turn.
Decide = Callable[[str, MoveOptions, int], Awaitable[Move]]


@dataclass
class _Exchange:
    """The exchange so far."""

    lines: list[str]
    answer: Reply | None = None
    builder: str = ""
    #: What has been said since the latest answer.
    plan: str | None = None
    objection: str | None = None
    accepted: bool = False


async def coordinate(turns: int, decide: Decide, crew: Crew) -> Reply:
    asked = "\n".join(f"{message.role}: {message.text}" for message in crew.request.messages)
    now = _Exchange([clip(asked, _REQUEST_CHARS)])
    for turn in range(1, turns + 1):
        if now.accepted or not any((options := _options(crew, now, left=turns - turn)).values()):
            break
        move = await decide(render(__package__, "transcript", lines=now.lines), options, turn)
        if move.member is None:
            break
        said = await _take(crew, now, move.part, move.member, (turn,))
        now.lines.append(f"{move.part} {move.member}: {clip(said, _TURN_CHARS)}")
    return now.answer or await crew.stand_in(turns)


def _options(crew: Crew, now: _Exchange, left: int) -> MoveOptions:
    """A plan or a verdict is of use only while a turn is left to act on it."""
    settled = now.answer is not None and now.plan is None and now.objection is None
    options: MoveOptions = {"worker": [] if settled else crew.able}
    if left and now.plan is None and crew.able:
        options["thinker"] = crew.able
    if left and settled and (others := [name for name in crew.able if crew.roster.may_check(name, now.builder)]):
        options["verifier"] = others
    return options


async def _take(crew: Crew, now: _Exchange, part: TeamRole, member: str, place: tuple[int, ...]) -> str:
    """Gives what the transcript shows of the turn."""
    chars = crew.roster.aside_chars
    answer = now.answer.text if now.answer else None
    brief = render(__package__, part, answer=answer, plan=now.plan, objection=now.objection, chars=chars)
    if part == "worker":
        if reply := await crew.work(place, member, brief):
            now.answer, now.builder, now.plan, now.objection = reply, member, None, None
            return reply.text
    elif part == "thinker":
        if said := await crew.remark(place, member, part, brief, object_of(plan=text_of(chars))):
            now.plan = str(said["plan"])
            return now.plan
    elif said := await crew.remark(
        place, member, part, brief, object_of(accept={"type": "boolean"}, why=text_of(chars, 0))
    ):
        now.accepted, now.objection = said["accept"], said["why"]
        return f"revise. {said['why']}"
    return "(failed)"

"""The coordinator: turn by turn, a choice of who goes next, as Thinker, Worker or Verifier."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from trinity.core.data import Record
from trinity.core.model import Reply
from trinity.core.prompts import render
from trinity.core.schemas import object_of, text_of
from trinity.core.text import clip
from trinity.harness.teams.crew import Crew, TeamRole

_REQUEST_CHARS, _TURN_CHARS = 2000, 300

#: For each available part, the members that may take it. Choosing a Worker with no members keeps the answer.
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
    exchange = _Exchange([clip(asked, _REQUEST_CHARS)])
    for turn in range(1, turns + 1):
        if exchange.accepted or not any((options := _options(crew, exchange, left=turns - turn)).values()):
            break
        move = await decide(render(__package__, "transcript", lines=exchange.lines), options, turn)
        if move.member is None:
            break
        said = await _take_turn(crew, exchange, move.part, move.member, (turn,))
        exchange.lines.append(f"{move.part} {move.member}: {clip(said, _TURN_CHARS)}")
    return exchange.answer or await crew.fall_back(turns)


def _options(crew: Crew, exchange: _Exchange, left: int) -> MoveOptions:
    """Return the legal moves. Thinker and Verifier are offered only while a turn is `left` to act on their words."""
    settled = exchange.answer is not None and exchange.plan is None and exchange.objection is None
    options: MoveOptions = {"worker": [] if settled else crew.able}
    if left and exchange.plan is None and crew.able:
        options["thinker"] = crew.able
    if left and settled and (others := [name for name in crew.able if crew.roster.may_check(name, exchange.builder)]):
        options["verifier"] = others
    return options


async def _take_turn(crew: Crew, exchange: _Exchange, part: TeamRole, member: str, place: tuple[int, ...]) -> str:
    """Play one turn, update the exchange, and return the turn's text for the transcript."""
    chars = crew.roster.aside_chars
    answer = exchange.answer.text if exchange.answer else None
    brief = render(__package__, part, answer=answer, plan=exchange.plan, objection=exchange.objection, chars=chars)
    if part == "worker":
        if reply := await crew.work(place, member, brief):
            exchange.answer, exchange.builder, exchange.plan, exchange.objection = reply, member, None, None
            return reply.text
    elif part == "thinker":
        if said := await crew.remark(place, member, part, brief, object_of(plan=text_of(chars))):
            exchange.plan = str(said["plan"])
            return exchange.plan
    elif said := await crew.remark(
        place, member, part, brief, object_of(accept={"type": "boolean"}, why=text_of(chars, 0))
    ):
        exchange.accepted, exchange.objection = said["accept"], said["why"]
        return f"revise. {said['why']}"
    return "(failed)"

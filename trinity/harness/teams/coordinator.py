"""The coordinator is a leader that chooses, turn by turn, who goes next as Thinker, Worker or Verifier.

A small frozen model, the reader, turns the transcript into a hidden state. A trained linear head scores the moves.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from trinity.core.data import Record
from trinity.core.errors import TrinityError, require_extra
from trinity.core.model import ProviderError, Reply
from trinity.core.prompts import render
from trinity.core.schemas import object_of, text_of
from trinity.core.text import clip
from trinity.harness.teams.crew import Crew, TeamRole
from trinity.models.local import LocalReader

PARTS: tuple[TeamRole, ...] = ("thinker", "worker", "verifier")
_REQUEST_CHARS, _TURN_CHARS = 2000, 300

Array = NDArray[np.float32]
#: For each available part, the members that may take it. If no member is listed as Worker, that part keeps the answer.
MoveOptions = dict[TeamRole, list[str]]


class Move(Record):
    part: TeamRole
    #: None ends the exchange.
    member: str | None


#: Chooses a move, given the transcript, the legal moves and the number of the turn.
Decide = Callable[[str, MoveOptions, int], Awaitable[Move]]


@dataclass
class _Exchange:
    lines: list[str]
    answer: Reply | None = None
    answered_by: str = ""
    #: What has been said since the latest answer.
    plan: str | None = None
    objection: str | None = None
    accepted: bool = False


async def coordinate(turns: int, decide: Decide, crew: Crew) -> Reply:
    """Play up to `turns` turns, and return the last answer. If there is none, the strongest member answers."""
    asked = "\n".join(f"{message.role}: {message.text}" for message in crew.request.messages)
    exchange = _Exchange([clip(asked, _REQUEST_CHARS)])
    for turn in range(1, turns + 1):
        if exchange.accepted or not any((options := _options(crew, exchange, turns_left=turns - turn)).values()):
            break
        move = await decide(render(__package__, "transcript", lines=exchange.lines), options, turn)
        if move.member is None:
            break
        said = await _take_turn(crew, exchange, move.part, move.member, (turn,))
        exchange.lines.append(f"{move.part} {move.member}: {clip(said, _TURN_CHARS)}")
    return exchange.answer or await crew.fall_back(turns)


def _options(crew: Crew, exchange: _Exchange, turns_left: int) -> MoveOptions:
    """Return the legal moves. Thinker and Verifier are offered only while a turn is left to act on their words."""
    unchallenged = exchange.answer is not None and exchange.plan is None and exchange.objection is None
    options: MoveOptions = {"worker": [] if unchallenged else crew.available}
    if turns_left and exchange.plan is None and crew.available:
        options["thinker"] = crew.available
    checkers = [name for name in crew.available if unchallenged and crew.roster.may_check(name, exchange.answered_by)]
    if turns_left and checkers:
        options["verifier"] = checkers
    return options


async def _take_turn(crew: Crew, exchange: _Exchange, part: TeamRole, member: str, place: tuple[int, ...]) -> str:
    """Play one turn, update the exchange, and return the turn's text for the transcript."""
    chars = crew.roster.aside_chars
    answer = exchange.answer.text if exchange.answer else None
    brief = render(__package__, part, answer=answer, plan=exchange.plan, objection=exchange.objection, chars=chars)
    if part == "worker":
        if reply := await crew.work(place, member, brief):
            exchange.answer, exchange.answered_by, exchange.plan, exchange.objection = reply, member, None, None
            return reply.text
    elif part == "thinker":
        if said := await crew.comment(place, member, part, brief, object_of(plan=text_of(chars))):
            exchange.plan = str(said["plan"])
            return exchange.plan
    elif said := await crew.comment(
        place, member, part, brief, object_of(accept={"type": "boolean"}, why=text_of(chars, 0))
    ):
        exchange.accepted, exchange.objection = said["accept"], said["why"]
        return f"revise. {said['why']}"
    return "(failed)"


@dataclass(frozen=True)
class CoordinatorHead:
    """A linear map, without bias, from a hidden state to a score for each member and each part."""

    members: Sequence[str]
    #: A row for each member, then one for each of PARTS.
    weights: Array
    #: The first singular directions of the reader's last feed-forward matrix, before and after its final norm.
    directions: Array
    #: The share by which each of those singular values is raised.
    offsets: Array

    def scores(self, state: Array) -> Array:
        """Score each member and part. With offsets, this omits the norm's factor, which changes no choice."""
        hidden, added = state
        if len(self.offsets):
            hidden = hidden + (self.offsets * (self.directions[0] @ added)) @ self.directions[1]
        scores: Array = self.weights @ hidden
        return scores

    def move(self, state: Array, options: MoveOptions) -> Move:
        return best_move(self.members, self.scores(state), options)

    def save(self) -> bytes:
        arrays = {"weights": self.weights, "directions": self.directions, "offsets": self.offsets}
        return safetensors.numpy.save({name: np.ascontiguousarray(each, np.float32) for name, each in arrays.items()})

    @classmethod
    def load(cls, members: Sequence[str], data: bytes) -> Self:
        return cls(members, **safetensors.numpy.load(data))


def best_move(members: Sequence[str], scores: Array, options: MoveOptions) -> Move:
    """Take the legal part with the highest score, and then its legal member with the highest score."""
    score = scores.tolist()
    part = max(options, key=lambda each: score[len(members) + PARTS.index(each)])
    return Move(part=part, member=max(options[part], key=lambda each: score[members.index(each)], default=None))


class Readers:
    """The reader models by name, each loaded on first use."""

    def __init__(self) -> None:
        self._open: dict[str, LocalReader] = {}

    async def read(self, name: str, transcript: str | None) -> Array:
        """Return the transcript's hidden state or, if it is None, the reader's singular directions."""
        if name not in self._open:
            require_extra("A coordinator", "local")
            self._open[name] = LocalReader(name)
        try:
            return np.asarray(await self._open[name].complete(transcript), np.float32)
        except ProviderError as error:
            raise TrinityError(f"coordinator.reader: {error}") from None

    async def close(self) -> None:
        for reader in self._open.values():
            await reader.close()

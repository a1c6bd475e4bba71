"""A team is a model made of several. For each request a leader decides who does what, and a crew asks those members."""

import contextlib
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trinity.config.task import AgentConfig
from trinity.config.team import Roster
from trinity.core.concurrency import together
from trinity.core.data import JsonObject, Record, canonical, seed_for
from trinity.core.errors import Rejected, TechnicalFailure
from trinity.core.messages import Message, ProviderBlock
from trinity.core.model import REFUSED, Address, Complete, ProviderError, Reply, Request, Usage
from trinity.harness.agent import ActorTraits, LimitedActor
from trinity.harness.conversations import StatelessMiddleware
from trinity.harness.middleware import Middleware
from trinity.harness.module import Harness
from trinity.harness.runner import ModuleFault, running
from trinity.sandbox.cells import Sandbox

TeamRole = Literal["thinker", "worker", "verifier", "conductor"]


class Contribution(Record):
    """One member's turn."""

    #: The turn's number. If step 2 writes a workflow of its own, writing it is (2, 0), and its steps are (2, 1) and on.
    place: tuple[int, ...]
    member: str
    model: str
    part: TeamRole
    #: One entry for each call that the turn made.
    usage: tuple[Usage | None, ...]
    problem: str | None = None


class Crew:
    """The members at work on one request, and the log of their turns. Leaders act through its methods."""

    def __init__(self, roster: Roster, request: Request, models: Complete, sandbox: Sandbox) -> None:
        """`models` is the pool of the roster's models."""
        self.roster, self.request, self._models, self._sandbox = roster, request, models, sandbox
        self._log: list[Contribution] = []
        #: Whether a member's service has failed, which is not the team's fault.
        self.service_failed = False
        #: Anything else that the leader wants recorded.
        self.trace: JsonObject = {}

    @property
    def contributions(self) -> list[Contribution]:
        """The turns so far, sorted by place and not by when they finished."""
        return sorted(self._log, key=lambda each: each.place)

    @property
    def available(self) -> list[str]:
        """The members that have not yet failed to answer this request, the strongest first."""
        failed = {each.member for each in self._log if each.problem and each.part == "worker"}
        return [name for name in self.roster.names if name not in failed]

    async def work(self, place: tuple[int, ...], member: str, brief: str = "", *, final: bool = True) -> Reply | None:
        """Return the member's answer, or None if it fails. Work that is not `final` is free text for other members."""
        seat, request = self.roster.seat(member), self._with_brief(brief)
        if not final:
            request = request.model_copy(update={"reply_schema": None, "max_tokens": self.roster.max_tokens})

        async def answer(model: Complete) -> Reply:
            if seat.harness is None:
                return await model(request)

            def send(outgoing: Request) -> Awaitable[Reply]:
                # A member may have no native tool calls, so it is not offered the harness's tool modules that way.
                return model(outgoing.model_copy(update={"tools": request.tools}))

            # Nothing is kept between requests, so the modules first catch up on the earlier steps.
            async with running(Harness.model_validate(seat.harness), self._sandbox) as runner:
                actor = LimitedActor(send, AgentConfig(), ActorTraits())
                harness = Middleware if request.turn else StatelessMiddleware
                return await harness(runner, actor.complete).complete(request)

        reply: Reply | None = await self.take_turn(place, member, seat.model, "worker", answer)
        return reply

    async def comment(self, place: tuple[int, ...], member: str, part: TeamRole, brief: str, schema: JsonObject) -> Any:
        """Ask the member's bare model about the request, for a reply in `schema`. Return None if it fails."""
        changes = {"reply_schema": schema, "max_tokens": self.roster.max_tokens, "turn": None}

        async def answer(model: Complete) -> Any:
            return (await model(self._with_brief(brief).model_copy(update=changes))).read(schema)

        return await self.take_turn(place, member, self.roster.seat(member).model, part, answer)

    async def fall_back(self, place: int, members: Sequence[str] = ()) -> Reply:
        """Ask `members` and then the others, until one answers. Their turns follow `place`. Raises `failure()`."""
        for member in dict.fromkeys([*members, *self.available]):
            if reply := await self.work((place := place + 1,), member):
                return reply
        raise self.failure()

    def failure(self) -> TechnicalFailure:
        """Return the error for having no answer. Unless a service failed, it counts as the team's loss."""
        kind = TechnicalFailure if self.service_failed else Rejected
        return kind(f"no member of the team could answer: {self.contributions[-1].problem}")

    def _with_brief(self, brief: str) -> Request:
        """Return the request with `brief` added at its end, so that its beginning stays in the providers' caches."""
        *earlier, last = self.request.messages
        turn = self.request.turn
        noted = turn and turn.model_copy(update={"notes": turn.notes + (brief,) * bool(brief)})
        last = Message.user(f"{last.text}\n\n{brief}", last.images) if brief else last
        return self.request.model_copy(update={"messages": (*earlier, last), "turn": noted})

    async def take_turn(
        self,
        place: tuple[int, ...],
        member: str,
        model: str,
        part: TeamRole,
        work: Callable[[Complete], Awaitable[Any]],
    ) -> Any:
        """Run `work` on `model` and log the turn. Return None if a call fails or `work` raises ValueError."""
        usage: list[Usage | None] = []
        scope = Address(self.request.address).at(turn=".".join(map(str, place)), member=member, **{"as": part})

        async def ask(request: Request) -> Reply:
            if request.turn:  # Only a member's harness needs the earlier steps.
                request = request.model_copy(update={"turn": request.turn.model_copy(update={"earlier": ()})})
            routed = {"model": model, "role": self.request.role, "address": scope.at(call=len(usage) + 1)}
            reply = await self._models(request.model_copy(update=routed))
            usage.append(reply.usage)
            if reply.stop == "refusal":
                raise ValueError(REFUSED)
            # One member's thinking is not valid in another's history.
            return reply.with_parts(part for part in reply.parts if not isinstance(part, ProviderBlock))

        try:
            result, problem = await work(ask), None
        except (TechnicalFailure, ProviderError, ModuleFault, ValueError) as error:
            result, problem = None, str(error)
            self.service_failed |= not isinstance(error, Rejected | ModuleFault | ValueError)
        done = Contribution(place=place, member=member, model=model, part=part, usage=tuple(usage), problem=problem)
        self._log.append(done)
        return result


#: Directs a crew to answer its request. Raises TechnicalFailure if no member answers.
Leader = Callable[[Crew], Awaitable[Reply]]


@dataclass(frozen=True)
class Team:
    """A leader with its members, as one model."""

    roster: Roster
    leader: Leader
    #: The pool of the roster's models.
    models: Complete
    sandbox: Sandbox
    #: Called with the crew once it has answered, or has failed by its own fault.
    report: Callable[[Crew], Awaitable[None]] | None = None

    async def complete(self, request: Request) -> Reply:
        """Return the team's reply, with every member's usage added up. Raises TechnicalFailure if no member answers."""
        crew = Crew(self.roster, request, self.models, self.sandbox)
        try:
            reply = await self.leader(crew)
        except Rejected:
            await self._report(crew)
            raise
        await self._report(crew)
        used = [usage for each in crew.contributions for usage in each.usage]
        counted = [usage for usage in used if usage is not None]
        return reply.model_copy(update={"usage": Usage.total(counted) if len(counted) == len(used) else None})

    async def _report(self, crew: Crew) -> None:
        if self.report:
            await self.report(crew)


async def alone(member: str, crew: Crew) -> Reply:
    """A leader that asks one member and no other. Like the two below, it is an untrained baseline for the test."""
    if reply := await crew.work((1,), member):
        return reply
    if crew.service_failed:
        raise crew.failure()
    return Reply(stop="refusal")


async def at_random(seed: int, crew: Crew) -> Reply:
    """A leader that asks a random member, and always the same one for the same request."""
    rng = random.Random(seed_for(seed, [message.text for message in crew.request.messages]))
    return await crew.fall_back(0, [rng.choice(crew.roster.names)])


async def majority(crew: Crew) -> Reply:
    """A leader that asks everyone, and takes the most common valid answer. A tie goes to the strongest member."""
    replies = await together(crew.work((place,), name) for place, name in enumerate(crew.roster.names, 1))
    votes: list[tuple[str, Reply]] = []
    for reply in filter(None, replies):
        with contextlib.suppress(ValueError):
            schema = crew.request.reply_schema
            votes.append((canonical(reply.read(schema) if schema else reply.whole_text().strip()), reply))
    counts = Counter(key for key, _ in votes)
    return max(votes, key=lambda vote: counts[vote[0]])[1] if votes else await crew.fall_back(len(replies))

"""An episode of the user's own agent. It gets an endpoint and a key of its own, and each of its calls is a step."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from trinity.adapters.builtin.shared_state import WRONG_EPISODE
from trinity.adapters.environment import DriverSession, Environment
from trinity.adapters.playable import grade_of
from trinity.adapters.repeats import tokens_of
from trinity.core.data import JsonObject, canonical, digest, sha256
from trinity.core.driver import AgentTurn, ModelAccess
from trinity.core.errors import FIX_AND_GO_ON, Interrupted, Rejected, TechnicalFailure, TrinityError
from trinity.core.messages import ToolResult
from trinity.core.model import REJECTED, Address, Listener, ProviderError, Reply, Request, Role, Wire
from trinity.core.text import counted
from trinity.harness.agent import ActorTraits, Decision, OutOfCalls
from trinity.harness.clients import ModelNames, name_asked
from trinity.harness.conversations import Answered
from trinity.harness.endpoint import DRAIN_SECONDS, Answerer, Refusal, new_key, serving
from trinity.harness.formats import actions_in
from trinity.harness.runner import ModuleFault
from trinity.harness.sites import Call, SiteConversations
from trinity.ledger.records.episodes import AgentFault, Step, StoredObservation
from trinity.models.relay import is_stateless
from trinity.models.translation import complete_for_agent
from trinity.models.wire.dialect import BOOKKEEPING
from trinity.runtime.exchanges import ExchangeWriter, hash_of_reply
from trinity.runtime.setup import EpisodeSetup, HostLink
from trinity.sandbox.cells import Sandbox

T = TypeVar("T")

#: No budget of the agent's holds calls to `llm.environment`, so this ends a simulated user that never stops.
_ENVIRONMENT_CALLS_A_STEP = 10
#: Likewise for the calls to other routes, of which an agent that embeds documents one by one makes many.
_MOST_RELAYED = 10_000
#: A shorter wait, as for a write to the ledger, is not why an agent timed out.
_NOTICEABLE_SECONDS = 0.25
_SPOILT = "the agent's stream began, and could not be ended as the model's reply was"


@dataclass(frozen=True)
class _Loss:
    reason: str
    fault: AgentFault | None = None


async def run_agent_episode(
    setup: EpisodeSetup, environment: Environment, sandbox: Sandbox, link: HostLink
) -> dict[str, object]:
    """Play one episode and return its `Episode` fields. Raises TechnicalFailure, and what `link.complete` raises."""
    calls = _AgentCalls(setup, sandbox, link)
    async with environment.session(setup.world, setup.case.instance) as session:
        loss = await calls.play(session)
        steps = [step for own in calls.steps for step in own]
        result: dict[str, object] = {"calls": calls.count, "tokens": calls.tokens, "cost": len(calls.steps)}
        result |= calls.requests.hashes() | calls.names.asked() | {"environment_calls": calls.environment_calls}
        exchanges = calls.exchanges.kept(len(calls.steps))
        result |= {"exchanges": exchanges, "is_whole": bool(exchanges and calls.steps and not (loss and loss.fault))}
        if loss:
            lost = {"outcome": "lost", "reason": loss.reason, "fault": loss.fault, "steps": steps}
            return result | lost | ({"grade": 0.0} if setup.score_range else {})
        receipt = await session.step(None)
    steps[-1:] = [step.model_copy(update={"feedback": receipt.feedback}) for step in steps[-1:]]
    result |= {"outcome": "won" if receipt.success else "lost", "score": receipt.score, "steps": steps}
    result |= {"grade": grade_of(receipt.score, setup.score_range, done=True)} if setup.score_range else {}
    silent = {"reason": "the agent never called the model", "fault": "silent"}
    return (
        result
        | {"last": StoredObservation.of(receipt.observation, link.put)}
        | ({"reason": "the agent returned"} if calls.steps else silent)
    )


async def steps_if_unchanged(
    setup: EpisodeSetup, exchanges: Iterable[tuple[Request, str]], sandbox: Sandbox, link: HostLink
) -> list[Step] | None:
    """Answer an agent's recorded requests again. Return the steps, or None at a reply that has another hash."""
    return await _AgentCalls(setup, sandbox, link).repeat(exchanges)


class _AskedNames:
    """The model names that the agent asks for in one episode, and the rule that routes them."""

    def __init__(self, setup: EpisodeSetup) -> None:
        self._known = self.rule = setup.names or ModelNames(actor=setup.traits)
        self._may_be_one = setup.may_use_one_name
        self._names: set[str] = set()

    def add(self, request: Request) -> bool:
        """Return False if an earlier name was taken for the agent's only one, and should have had another model."""
        self._names |= {name_asked(request)} - {""}
        if self._may_be_one and len(self._names) == 1 and not all(map(self.rule.is_actor, self._names)):
            self.rule = self.rule.model_copy(update={"aliases": (*self.rule.aliases, *self._names)})
        return self.rule is self._known or len(self._names) == 1

    def asked(self) -> dict[str, object]:
        """The episode's `actor_names` and `other_names`."""
        own = {name for name in self._names if self.rule.is_actor(name)}
        return {"actor_names": sorted(own), "other_names": sorted(self._names - own)}


class _AgentCalls:
    def __init__(self, setup: EpisodeSetup, sandbox: Sandbox, link: HostLink) -> None:
        self._setup, self._link = setup, link
        self.names = _AskedNames(setup)
        self._sites = SiteConversations(setup.harness, sandbox, self._call, self.names.rule.traits_for, setup.case.id)
        #: For each of the agent's requests, in the order in which they came.
        self.steps: list[list[Step]] = []
        self.requests, self.exchanges = AgentRequests(), ExchangeWriter(link.put)
        self.count = self.environment_calls = self._in_flight = 0
        self.tokens: int | None = 0
        self._repeats: Counter[str] = Counter()
        self._environment_repeats: Counter[str] = Counter()
        self._relayed: Counter[str] = Counter()
        self._unfinished: set[asyncio.Task[Any]] = set()
        #: The sum of the replies' `held_seconds`.
        self._held = 0.0
        self._heard = time.monotonic()
        self._idle = asyncio.Event()
        self._idle.set()
        self._rejection = ""
        #: Set when the episode cannot go on, whatever the agent makes of the error that it is sent.
        self._end: asyncio.Future[_Loss | Exception] = asyncio.Future()

    async def play(self, session: DriverSession) -> _Loss | None:
        """Run the agent until it returns or is stopped, and then wait for its calls, which are paid for."""
        async with (
            contextlib.aclosing(self._sites),
            self._finishing_calls(),
            self._serving(self._answer, self._setup.traits, "actor") as access,
            self._serving(self._answer_environment, self._setup.environment_traits, "environment") as environment,
        ):
            access = replace(access, environment=environment)
            agent, patience = asyncio.create_task(session.play(access)), self._setup.agent_seconds
            endings: list[asyncio.Future[Any]] = [agent, self._end]
            try:
                while not (agent.done() or self._end.done()):
                    quiet = 0 if self._in_flight else time.monotonic() - self._heard
                    if quiet >= patience:
                        how = f"it neither called the model nor returned for {patience:g} s (limits.driver_seconds)"
                        self._stop(_Loss(f"the agent hung: {how}", "hung"))
                    await asyncio.wait(endings, timeout=patience - quiet, return_when=asyncio.FIRST_COMPLETED)
            finally:
                agent.cancel()
                [crash] = await asyncio.gather(agent, return_exceptions=True)
            await self._idle.wait()
        if isinstance(end := self._end.result() if self._end.done() else None, Exception):
            raise end
        if isinstance(crash, Interrupted):
            raise crash
        if str(crash) == WRONG_EPISODE:
            raise TrinityError(WRONG_EPISODE, FIX_AND_GO_ON)
        if end or crash is None:
            return end
        return _Loss(self._rejection or f"the agent crashed: {crash}", "crashed")

    async def repeat(self, exchanges: Iterable[tuple[Request, str]]) -> list[Step] | None:
        steps: list[Step] = []
        async with contextlib.aclosing(self._sites):
            for request, given in exchanges:
                exchange = await self._sites.answer(request)
                if hash_of_reply(exchange.reply) != given:
                    return None
                steps += self._steps_of(request, exchange)
        return steps

    def _serving(self, answer: Answerer, traits: ActorTraits, role: Role) -> AbstractAsyncContextManager[ModelAccess]:
        def kept_answer(request: Request, listener: Listener | None) -> Awaitable[tuple[Reply, JsonObject]]:
            return self._outliving_agent(answer(request, listener), listener)

        def kept_relay(request: Request) -> Awaitable[Reply]:
            return self._outliving_agent(self._relay(request, role), request.route.listener if request.route else None)

        return serving(kept_answer, traits.model, new_key(), relay=kept_relay if traits.protocols else None)

    @contextlib.asynccontextmanager
    async def _finishing_calls(self) -> AsyncIterator[None]:
        """If the episode is cancelled, give the calls that its agent has left some time to be recorded."""
        try:
            yield
        finally:
            if self._unfinished:
                await asyncio.wait(self._unfinished, timeout=DRAIN_SECONDS)
            for task in self._unfinished:
                task.cancel()

    async def _outliving_agent(self, work: Awaitable[T], listener: Listener | None) -> T:
        """Finish a call even if the agent hangs up, since it is paid for.

        If the reply would have been in time but for the run's own waits, the agent's timeout is nobody's loss.
        """
        held_before, left_at = self._held, -math.inf

        async def finish() -> T:
            result, held = await work, self._held - held_before
            if held > _NOTICEABLE_SECONDS and time.monotonic() - held < left_at:
                self._stop(TechnicalFailure("the agent gave up on a call that the run had kept waiting"))
            return result

        self._unfinished.add(task := asyncio.create_task(finish()))
        task.add_done_callback(self._unfinished.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not (listener and listener.has_begun):
                left_at = time.monotonic()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())  # Nobody is left to tell.
            raise

    async def _answer(self, request: Request, listener: Listener | None) -> tuple[Reply, JsonObject]:
        if len(self.steps) >= (most := self._setup.action_budget):
            self._stop(_Loss(f"the action budget ran out: the agent may make {counted(most, 'call')}"))
        if not self.names.add(request):
            self._stop(_Loss("the agent asked for a second model, after the actor had answered for its first"))
        with self._answering(listener):
            self.steps.append(steps := [])
            place = len(self.steps)
            self.requests.add(request := self.names.rule.routed(request))
            try:
                exchange = await self._sites.answer(request, listener)
            except (Rejected, ProviderError) as rejection:
                self._rejection = f"{REJECTED}: {rejection}"
                raise
            steps += self._steps_of(request, exchange)
            self.exchanges.add(place, request, exchange.reply)
            return exchange.reply, {}

    async def _answer_environment(self, request: Request, listener: Listener | None) -> tuple[Reply, JsonObject]:
        """Answer a simulated user or a judge, whatever model it names. Its failure is not the agent's loss."""
        traits, most = self._setup.environment_traits, _ENVIRONMENT_CALLS_A_STEP * self._setup.action_budget

        def call(outgoing: Request) -> Awaitable[Reply]:
            return self._complete(self._addressed(outgoing, "environment", self._environment_repeats))

        with self._answering(listener):
            self.environment_calls += 1
            if self.environment_calls > most:
                raise TechnicalFailure(f"llm.environment got more than {most} calls; raise the task's action_budget")
            try:
                return await complete_for_agent(
                    call, request.streamed_to(listener), traits.protocols, traits.native_tools
                ), {}
            except (Rejected, ProviderError) as rejection:
                raise TechnicalFailure(f"the environment model failed: {rejection}") from None

    async def _relay(self, request: Request, role: Role) -> Reply:
        """Pass on a call to another route. It is capped and recorded, but is no step."""
        route = request.route
        assert route is not None
        if self._relayed.total() >= _MOST_RELAYED:
            self._stop(_Loss(f"the agent made more than {_MOST_RELAYED:,} calls to other routes"))
        # Two harnesses must not share a call that makes or reads something at the service, such as a conversation.
        name = digest([request.messages[0].text, None if is_stateless(route) else self._setup.scope])[:16]
        with self._answering(route.listener):
            self._relayed[name] += 1
            address = Address(self._setup.scope).at(role=role, request=name, ask=self._relayed[name])
            if role == "actor":
                return self._counted(await self._complete(self.names.rule.relayed(request).at(address)))
            self.environment_calls += 1
            return await self._complete(request.at(address, role))

    @contextlib.contextmanager
    def _answering(self, listener: Listener | None) -> Iterator[None]:
        """Count a request as in flight. Any error but a rejection, which the agent may get over, ends the episode.

        So does a stream that cannot show what was recorded, such as a reply that took a second attempt. That is
        nobody's loss: the episode is played again, and then gets the record at once.
        """
        if self._end.done():
            raise Refusal(403, "This episode is over.")
        self._in_flight += 1
        self._idle.clear()
        try:
            yield
            if listener and listener.is_cut_off:
                raise TechnicalFailure(_SPOILT)
        except (Rejected, ProviderError):
            if listener and listener.has_begun:
                self._stop(TechnicalFailure(_SPOILT))
            raise
        except Exception as error:
            self._stop(_Loss(str(error)) if isinstance(error, ModuleFault | OutOfCalls) else error)
            known = isinstance(error, ModuleFault | OutOfCalls | TechnicalFailure | TrinityError)
            raise Refusal(403, f"This episode is over: {error if known else 'it failed'}") from None
        finally:
            self._in_flight, self._heard = self._in_flight - 1, time.monotonic()
            if not self._in_flight:
                self._idle.set()

    async def _call(self, request: Request) -> Reply:
        if self._setup.traits.call_budget is not None and self._repeats.total() >= self._setup.traits.call_budget:
            raise OutOfCalls
        return self._counted(await self._complete(self._addressed(request, "actor", self._repeats)))

    async def _complete(self, request: Request) -> Reply:
        reply = await self._link.complete(request)
        self._held += reply.held_seconds
        return reply

    def _counted(self, reply: Reply) -> Reply:
        self.count += 1
        used = reply.usage.input_tokens + reply.usage.output_tokens if reply.usage else None
        self.tokens = None if self.tokens is None or used is None else self.tokens + used
        return reply

    def _addressed(self, request: Request, role: Role, repeats: Counter[str]) -> Request:
        """A call's address is its content, since an agent's calls may come in any order. Equal ones are counted."""
        content = request.model_dump(mode="json", exclude={"translation"})
        if wire := request.wire:
            content["wire"] = [wire.protocol, deciding_fields(wire)]
        repeats[name := digest(content)[:16]] += 1
        return request.at(Address(self._setup.scope).at(role=role, request=name, ask=repeats[name]), role)

    def _stop(self, why: _Loss | Exception) -> None:
        if not self._end.done():
            self._end.set_result(why)

    def _steps_of(self, request: Request, exchange: Answered) -> list[Step]:
        """One step for the reply, after one for each further result that the request brought."""
        self._link.module_ns.update(exchange.module_ns)
        if (turn := exchange.turn) is None:
            return []
        reply, actions = exchange.reply, actions_in(exchange.reply, request)
        more = len(actions) > 1 or (reply.tool_calls and reply.text.strip())
        whole = AgentTurn(text=reply.text.strip(), calls=tuple(actions)) if more else None
        others = max(len(request.messages[-1].only(ToolResult)) - 1, 0)
        decided = [
            (each.observation, Decision(action=each.action)) for each in turn.earlier[len(turn.earlier) - others :]
        ]
        decided.append((turn.observation, Decision(action=actions[0], turn=whole).with_log(exchange.log)))
        return [
            Step(
                observation=StoredObservation.of(seen, self._link.put),
                action_schema=turn.action_schema,
                system=request.system,
                call=Call.of(request),
                site=self._sites.number_of(request),
                decision=decision,
            )
            for seen, decision in decided
        ]


#: The parts of a request's envelope that the ledger holds as text. Its conversation has only the system prompt.
_RECORDED = ("system", "instructions", "messages", "input", "tools")


def deciding_fields(wire: Wire) -> JsonObject:
    """The fields of a request, beside its conversation, that can change the reply."""
    return {key: value for key, value in wire.envelope.items() if key not in (*BOOKKEEPING, "model")}


@dataclass
class AgentRequests:
    _texts: set[str] = field(default_factory=set)
    _images: set[bytes] = field(default_factory=set)
    _settings: set[str] = field(default_factory=set)

    def add(self, request: Request) -> None:
        # After the first request, the assistant's messages are the model's own and no part of the case.
        given = [each for each in request.messages if each.role == "user" or not self._texts]
        self._texts.update([request.system, *(each.text for each in given)])
        self._images.update(image for each in given for image in each.images)
        if request.wire:
            fields = deciding_fields(request.wire).items()
            self._settings.add(canonical({key: value for key, value in fields if key not in _RECORDED}))

    def hashes(self) -> dict[str, str]:
        """The episode's `shown` and `settings`. Neither depends on the order of the requests."""
        if not self._texts:
            return {}
        shown = sorted({*(" ".join(tokens_of(text)) for text in self._texts), *map(sha256, self._images)})
        return {"shown": digest(shown)[:16], "settings": digest(sorted(self._settings))[:16]}

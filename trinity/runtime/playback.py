"""Trying a harness on a recorded episode, with no model, agent or driver, and copying the episode if nothing changes.

If the model gets the same requests, and the agent or the driver the same replies, then the episode is the same.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping
from typing import Literal

from pydantic import Field

from trinity.core.data import JsonObject, Record, compact, digest, sha256
from trinity.core.driver import Observation
from trinity.core.model import ProviderError, Reply, Request
from trinity.core.secrets import without_keys
from trinity.harness.agent import Agent, Decision, OutOfCalls
from trinity.harness.members import OWN
from trinity.harness.module import Harness
from trinity.harness.runner import ModuleFault, running
from trinity.ledger.records.episodes import Episode, Step
from trinity.ledger.replies import CallKey, RequestShapes, case_of, rivals_of
from trinity.ledger.scratch import ScratchTable
from trinity.runtime.agent_loop import steps_if_unchanged
from trinity.runtime.calls import AnsweredCall, Calls, Unrecorded
from trinity.runtime.exchanges import Exchanges
from trinity.runtime.setup import EpisodeSetup, HostLink
from trinity.sandbox.cells import Sandbox

_TABLE = "CREATE TABLE played (key, address, PRIMARY KEY (key, address))"
_RIVALS_FIRST = "SELECT address FROM played WHERE key = ? ORDER BY instr(address, ?) <> 1, rowid"
#: A playback only computes, and takes a sandbox, so more at once would gain nothing.
_AT_ONCE = 4


class Playback(Record):
    """What it takes, besides an episode and its calls, to try another harness on it."""

    version: Literal[1] = 1
    #: A hash of all that decided the episode, besides its harness and the replies.
    conditions: str
    #: The `_wording` of its harness.
    wording: str | None
    #: The calls that its harness made, by their addresses within the episode, with the model that each named.
    calls: dict[str, str]
    #: The calls that no harness sees, such as a judge's.
    other_calls: tuple[str, ...]
    exchanges: Exchanges | None = Field(default=None, exclude_if=lambda exchanges: exchanges is None)


class Playbacks:
    """The episodes that a stage can share. Each has a `playback` event, which for a copy only names its original."""

    def __init__(self, calls: Calls, sandbox: Sandbox) -> None:
        self._calls, self._journal, self._sandbox = calls, calls.journal, sandbox
        self._shapes, self._slots = RequestShapes(_hash_only), asyncio.Semaphore(_AT_ONCE)
        self._playing: dict[str, dict[asyncio.Event, str | None]] = defaultdict(dict)
        self._played = ScratchTable("played", _TABLE)
        for address in self._journal.addresses("playback"):
            self._enter(address)

    @contextlib.asynccontextmanager
    async def turn(self, address: str, harness: Harness) -> AsyncIterator[None]:
        """Wait while the case is being played under any harness that this one may turn out to equal."""
        case, wording = case_of(address), _wording(harness)
        while other := next((end for end, its in self._playing[case].items() if _may_agree(wording, its)), None):
            await other.wait()
        self._playing[case][ended := asyncio.Event()] = wording
        try:
            yield
        finally:
            ended.set()
            del self._playing[case][ended]
            if not self._playing[case]:
                del self._playing[case]

    def keep(
        self, setup: EpisodeSetup, conditions: str, made: Mapping[str, AnsweredCall | None], exchanges: object
    ) -> None:
        """Record how to play back an episode that has just been played, and that `made` these calls."""
        calls = {at.removeprefix(setup.scope): call for at, call in made.items() if call and not call.is_stateful}
        if len(calls) == len(made) and not self._journal.replaying:
            own = {at: call.model for at, call in calls.items() if not call.is_relayed and is_actors(at)}
            fields = {"conditions": conditions, "wording": _wording(setup.harness), "exchanges": exchanges}
            playback = Playback.model_validate(fields | {"calls": own, "other_calls": sorted(calls.keys() - own)})
            self._journal.record_soon("playback", setup.scope, playback.as_json())
            self._enter(setup.scope)

    def forget(self, address: str) -> None:
        """Drop the playback of an episode that is about to be played again."""
        if not self._journal.replaying and self._journal.find("playback", address):
            self._journal.record_soon("playback", address, {})

    def original_of(self, address: str) -> str | None:
        return (self._journal.find("playback", address) or {}).get("same_as")

    async def is_unchanged(self, setup: EpisodeSetup, episode: Episode) -> bool:
        if (playback := self._find(episode.same_as or episode.address)) is None:
            return False
        return episode.harness == setup.harness.id or await self._try(setup, episode, playback) is not None

    async def copy(self, setup: EpisodeSetup, conditions: str) -> tuple[Episode, float] | None:
        """Find an episode that the harness leaves unchanged, and record its calls at `setup.scope` as shared.

        Returns that episode with this harness's steps, and the seconds that playing it would have taken.
        """
        if not self._played.may_hold(case := case_of(setup.scope)):
            return None
        for (address,) in self._played.execute(_RIVALS_FIRST, (case, rivals_of(setup.scope))).fetchall():
            playback, recorded = self._find(address), self._journal.find("episode", address)
            if address == setup.scope or not (playback and recorded and playback.conditions == conditions):
                continue
            tried = await self._try(setup, original := Episode.model_validate(recorded), playback)
            if tried and self._share_calls(playback, address, setup.scope):
                steps, module_ns = tried
                self._journal.record_soon("playback", setup.scope, {"same_as": address})
                seconds = 0.0
                if timed := self._journal.find("duration", address):
                    # The copy is charged for its own modules in place of the original's.
                    theirs = (self._journal.find("module-time", address) or {"seconds": {}})["seconds"]
                    seconds = max(timed["seconds"] - sum(theirs.values()), 0) + module_ns.total() / 1e9
                    self.record_module_time(setup.scope, module_ns)
                return original.model_copy(update={"steps": tuple(steps), "same_as": address}), seconds
        return None

    def record_module_time(self, address: str, module_ns: Mapping[str, int]) -> None:
        """Record how much of a test episode's duration each module's code took."""
        if seconds := {name: round(taken / 1e9, 6) for name, taken in module_ns.items()}:
            self._journal.record_soon("module-time", address, {"seconds": {**seconds}})

    def _enter(self, address: str) -> None:
        self._played.put(case := case_of(address), (case, str(address)))

    def _find(self, address: str) -> Playback | None:
        payload = self._journal.find("playback", address) or {}
        payload.pop("address", None)
        return Playback.model_validate(payload) if payload.get("version") == 1 else None

    async def _try(
        self, setup: EpisodeSetup, episode: Episode, playback: Playback
    ) -> tuple[list[Step], Counter[str]] | None:
        """The steps with this harness's own notes, and each module's nanoseconds. None at the first difference."""
        if not _may_agree(_wording(setup.harness), playback.wording):
            return None
        unasked, setup = dict(playback.calls), setup.model_copy(update={"scope": episode.address})

        async def complete(request: Request) -> Reply:
            sent, paid = (self._journal.find(kind, request.address) for kind in ("call", "reply"))
            is_expected = unasked.pop(request.address.removeprefix(episode.address), None) == request.model
            if not (is_expected and paid and sent["request"] == self._shapes.of(request, sent["request"]["model"])):
                raise Unrecorded(request.address)
            return Reply.model_validate(paid["reply"])

        async with self._slots:
            link, steps = HostLink(complete, _hash_only), None
            with contextlib.suppress(Unrecorded, ModuleFault, OutOfCalls, ProviderError):
                if playback.exchanges:
                    exchanges = playback.exchanges.read(self._journal.artifacts.get)
                    steps = await steps_if_unchanged(setup, exchanges, self._sandbox, link)
                else:
                    steps = await self._driver_steps(setup, episode, link)
        if not steps or unasked:
            return None
        steps[-1] = steps[-1].model_copy(update={"feedback": episode.steps[-1].feedback})
        return steps, link.module_ns

    async def _driver_steps(self, setup: EpisodeSetup, episode: Episode, link: HostLink) -> list[Step] | None:
        steps: list[Step] = []
        schema: JsonObject = {}
        async with running(setup.harness, self._sandbox, setup.case.id) as runner:
            agent = Agent(setup.agent, runner, link.complete, setup.traits, setup.scope)
            for step in episode.steps:
                seen, schema = step.observation, schema if step.action_schema is None else step.action_schema
                images = [*map(self._journal.artifacts.get, seen.images)]
                decision = await agent.act(Observation(text=seen.text, data=seen.data, images=images), schema)
                if _effect(decision) != _effect(step.decision):
                    return None
                steps.append(step.model_copy(update={"decision": decision}))
        link.module_ns.update(runner.module_ns)
        return steps

    def _share_calls(self, playback: Playback, original: str, copy: str) -> bool:
        """Record the original's calls as the copy's too, unless its harness has had one of those replies elsewhere."""
        shared = []
        for within in (*playback.calls, *playback.other_calls):
            sent, paid = (self._journal.find(kind, original + within) for kind in ("call", "reply"))
            call = CallKey.of(copy + within, sent["request"])
            if not (found := paid and self._journal.replies.find(call, paid.get("draw", 0))):
                return False
            shared.append((call, sent, found))
        for call, sent, found in shared:
            if not found.is_own:
                asked = {"role": sent["role"], "request": sent["request"]}
                self._calls.record_reuse(call, asked, found, sent.get("saved_seconds", 0))
        return True


def is_actors(call: str) -> bool:
    """Whether the call at this address was made for the actor, and not for a judge or a simulated user."""
    return "/role=environment" not in call


def _wording(harness: Harness) -> str | None:
    """A hash of what the harness puts into every request, and whom it asks. None if that depends on the site."""
    always = [[each.prompt, each.when == "query" and each.id] for each in harness.modules if each.always_shows]
    asked_first = harness.policy.members[0] if harness.policy else OWN
    texts = [harness.system_prompt, harness.tool_descriptions, always]
    return None if len(harness.sites) > 1 else digest([*texts, asked_first])[:12]


def _may_agree(wording: str | None, other: str | None) -> bool:
    return wording == other or None in (wording, other)


def _effect(decision: Decision) -> str:
    """What the driver gets. It is compared as text, since Python takes 1 for True."""
    return compact(decision.model_dump(mode="json", include={"action", "turn", "problem"}))


def _hash_only(data: bytes) -> str:
    """The name of an artifact, which is not stored."""
    return sha256(without_keys(data))

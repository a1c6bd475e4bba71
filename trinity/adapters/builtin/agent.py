"""The user's own agent, a function or a command, with its cases and its score. It reaches its model over HTTP."""

import asyncio
import inspect
import numbers
import os
import shutil
import subprocess
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field

from trinity.adapters.builtin.cases import AnySpelling, own_copy, read_cases
from trinity.adapters.builtin.options import read_options
from trinity.adapters.builtin.program import hashes_of_files
from trinity.adapters.builtin.scorers import is_same
from trinity.adapters.builtin.watched_case import WatchedCase
from trinity.adapters.loading import load_own, own_sources, parts_of
from trinity.adapters.scorer_trial import ScorerTrial, try_agent_scorer
from trinity.core.data import JsonObject, Record, digest, legible
from trinity.core.driver import Driver, Observation, Receipt, Session
from trinity.core.errors import BadInput, TrinityError
from trinity.core.network import ModelAccess
from trinity.core.text import clip

AgentFunction = Callable[[Any, Any], Any]
Scorer = Callable[[Any, Any], Any]
_SHOWN_CHARS, _FEEDBACK_CHARS = 2000, 20_000
# A case holds its answer, so the router and the modules see nothing of it before the agent does.
_OPENING = "The agent makes its own requests."


class AgentOptions(Record):
    cases: str
    records: str | None = None
    columns: tuple[str, ...] | None = Field(default=None, min_length=1)
    function: str | None = None
    command: tuple[str, ...] | None = Field(default=None, min_length=1)
    score: str | None = None


@dataclass
class _AgentRun:
    case: JsonObject
    #: Holds the output, once the agent has returned one.
    outputs: list[Any] = field(default_factory=list)
    awaited: Future[Any] | None = None


class OwnAgent(Driver):
    """`play` runs the agent, and `step` scores its output."""

    def __init__(
        self, agent: AgentFunction, cases: Sequence[JsonObject], score: Scorer | None, identity: object
    ) -> None:
        super().__init__()
        unanswered = (each for each in cases if AnySpelling(each).get("answer") in (None, ""))
        if score is None and (bad := next(unanswered, None)):
            raise BadInput(f'the case {clip(legible(bad), 100)} has no "answer"; give it one, or name a score function')
        self._agent, self._cases, self._score, self._identity = agent, cases, score or _same_as_answer, identity
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()

    def fingerprint(self) -> str:
        return digest([self._cases, self._identity])

    def load_benchmark(self, world: dict[str, Any]) -> Sequence[dict[str, Any]]:
        return self._cases

    def initial_state(self, world: dict[str, Any], instance: dict[str, Any]) -> JsonObject:
        """A row that stands in two parts of a split is one case."""
        return {key: value for key, value in instance.items() if key != "split"}

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        attempt = _AgentRun(instance or self._cases[0])
        return Session(observation=Observation(text=_OPENING), action_schema={"type": "null"}, state=attempt)

    def play(self, session: Session, access: ModelAccess) -> None:
        attempt: _AgentRun = session.state
        attempt.outputs.append(self._result(self._agent(own_copy(attempt.case), access), attempt))

    def step(self, session: Session, action: Any) -> Receipt:
        attempt: _AgentRun = session.state
        if not attempt.outputs:
            return Receipt(observation=session.observation, done=True, score=0)
        [output] = attempt.outputs
        case = WatchedCase(attempt.case)
        score, feedback = _read_score(self._result(self._score(case, output), attempt))
        # The author sees what the model was sent anyway. Of the rest, it gets only what the scorer went by.
        if feedback is None and score < 1 and (read := case.read()):
            feedback = f"The case was scored by {clip(legible(read), _SHOWN_CHARS)}"
        said = Observation(text=f"The agent returned: {clip(str(output), _SHOWN_CHARS)}")
        return Receipt(observation=said, done=True, success=score >= 1, score=score, feedback=feedback)

    def try_scorer(self, instance: JsonObject, other: JsonObject) -> ScorerTrial:
        def grade(case: JsonObject, output: Any) -> float:
            return _read_score(self._result(self._score(own_copy(case), output), _AgentRun(case)))[0]

        return try_agent_scorer(self._score, grade, instance, other)

    def close(self, session: Session) -> None:
        if session.state.awaited and session.state.awaited.cancel():
            self._loop = None  # The abandoned agent may be blocking it.

    def _result(self, value: Any, attempt: _AgentRun) -> Any:
        """Await the result of an async function. All share one event loop, as they would in the user's program."""
        if not inspect.isawaitable(value):
            return value
        with self._starting:
            if (loop := self._loop) is None:
                loop = self._loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="trinity-agent", daemon=True).start()
        attempt.awaited = asyncio.run_coroutine_threadsafe(_awaited(value), loop)
        return attempt.awaited.result()

    def shut_down(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)


async def _awaited(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except SystemExit as error:  # It would end the loop.
        raise TrinityError(f"it called exit({error.code})") from None


def _same_as_answer(case: JsonObject, output: object) -> bool:
    accepted = case["answer"] if isinstance(case["answer"], list) else [case["answer"]]
    return output == case["answer"] or any(is_same(str(output), str(each)) for each in accepted)


def _read_score(result: Any) -> tuple[float, str | None]:
    score, feedback = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    score = score.item() if hasattr(score, "item") else score  # numpy's
    if not isinstance(score, numbers.Real) or not 0 <= float(score) <= 1:
        raise TrinityError(
            f"score must return a bool, a number from 0 to 1, or one of those and feedback; it gave {result!r:.100}"
        )
    return float(score), None if feedback is None else clip(str(feedback), _FEEDBACK_CHARS)


def variables_for(access: ModelAccess) -> dict[str, str]:
    """The variables that the OpenAI and Anthropic SDKs read."""
    unproxied = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    return {
        "OPENAI_BASE_URL": access.base_url,
        "OPENAI_API_BASE": access.base_url,
        "OPENAI_API_KEY": access.api_key,
        "ANTHROPIC_BASE_URL": access.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": access.api_key,
        # The OpenAI Agents SDK would upload each episode.
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "no_proxy": ",".join(dict.fromkeys(unproxied.split(","))),
    }


def _running(command: Sequence[str]) -> AgentFunction:
    def run(case: JsonObject, access: ModelAccess) -> str:
        variables, line = os.environ | variables_for(access), f"{legible(case)}\n"
        done = subprocess.run(
            command, input=line, env=variables, capture_output=True, encoding="utf-8", errors="replace"
        )
        if done.returncode:
            raise TrinityError(f"its command ended with status {done.returncode}: {clip(done.stderr.strip(), 400)}")
        return done.stdout.strip()

    return run


def _with_variables(function: AgentFunction) -> AgentFunction:
    """A worker plays one episode at a time, so a client that is made with no arguments finds that episode's key."""

    def run(case: JsonObject, access: ModelAccess) -> Any:
        os.environ.update(variables_for(access))
        return function(case, access)

    return run


def _function(option: str, name: str) -> Callable[..., Any]:
    if not parts_of(name)[1] or not callable(function := load_own(name, Path())):
        raise BadInput(
            f'options.{option} must name a function, such as "./agent.py:{option.replace("function", "agent")}"'
        )
    return function


def create_driver(options: Mapping[str, Any]) -> Driver:
    if not options:
        raise BadInput(
            "options: is empty; name cases, and a function or a command. (If trinity.optimize made this run, only "
            "that call has its agent.)"
        )
    own = read_options(AgentOptions, options)
    if (own.function is None) == (own.command is None):
        raise BadInput('options: name either function = "./agent.py:agent" or command = ["node", "agent.js"]')
    if own.command and not shutil.which(own.command[0]):
        raise BadInput(f"options.command: there is no program {own.command[0]}")
    agent = _running(own.command) if own.command else _with_variables(_function("function", str(own.function)))
    score = _function("score", own.score) if own.score else None
    sources = [own_sources(name, Path()) for name in (own.function, own.score) if name]
    cases = read_cases(Path(own.cases), records=own.records, columns=own.columns)
    return OwnAgent(agent, cases, score, [sources, hashes_of_files(own.command or ())])

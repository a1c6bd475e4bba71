"""The driver for the user's own agent: a function or a command, with its cases and its score function."""

import asyncio
import contextlib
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
from typing import Any, Literal

from pydantic import Field

from trinity.adapters.builtin.cases import AnySpelling, WatchedCase, copy_of_case, read_cases
from trinity.adapters.builtin.program import hashes_of_files
from trinity.adapters.builtin.scorers import is_same
from trinity.adapters.builtin.shared_state import AT_IMPORT, playing, turn_off_caches
from trinity.adapters.loading import load_user_function, read_options, user_sources
from trinity.adapters.scorer_trial import InvalidScore, ScorerTrial, try_agent_scorer
from trinity.core.data import JsonObject, Record, digest, legible
from trinity.core.driver import Driver, ModelAccess, Observation, Receipt, Session
from trinity.core.errors import BadInput, TrinityError
from trinity.core.text import clip

AgentFunction = Callable[[Any, Any], Any]
Scorer = Callable[[Any, Any], Any]
_SHOWN_CHARS, _FEEDBACK_CHARS = 2000, 20_000
# The first observation shows nothing of the case, since the case holds its answer.
_OPENING = "The agent makes its own requests."


class AgentOptions(Record):
    """Your own agent, with its cases and its scorer."""

    cases: str
    """A data file."""
    records: str | None = None
    """Which list or sheet of that file holds the rows."""
    columns: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The columns' names, if it has no header."""
    function: str | None = None
    """The agent, such as `"./agent.py:agent"`."""
    command: tuple[str, ...] | None = Field(default=None, min_length=1)
    """In place of `function`, a program that reads a case as one line of JSON and prints its output."""
    score: str | None = None
    """The scorer, such as `"./agent.py:score"`. By default the output must equal the case's `answer`."""


@dataclass
class _Attempt:
    case: JsonObject
    #: Holds the output, once the agent has returned one.
    outputs: list[Any] = field(default_factory=list)
    #: The running call of an async agent or score function.
    awaited: Future[Any] | None = None


class OwnAgent(Driver):
    """`play` runs the agent, which reaches its model over HTTP. Then one `step` scores its output."""

    def __init__(
        self,
        agent: AgentFunction,
        cases: Sequence[JsonObject],
        score: Scorer | None,
        identity: object,
        runs_in: Literal["threads", "worker", "command"] = "threads",
    ) -> None:
        """`identity` is any JSON value that changes when the code of `agent` or `score` does."""
        super().__init__()
        unanswered = (each for each in cases if AnySpelling(each).get("answer") in (None, ""))
        if score is None and (bad := next(unanswered, None)):
            raise BadInput(f'the case {clip(legible(bad), 100)} has no "answer"; give it one, or name a score function')
        self._agent, self._cases, self._score, self._identity = agent, cases, score or _same_as_answer, identity
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting, self._runs_in, self._caches = threading.Lock(), runs_in, contextlib.ExitStack()

    def fingerprint(self) -> str:
        return digest([self._cases, self._identity])

    def load_benchmark(self, world: dict[str, Any]) -> Sequence[dict[str, Any]]:
        return self._cases

    def initial_state(self, world: dict[str, Any], instance: dict[str, Any]) -> JsonObject:
        """Leave out `split`, so that a row that is listed for two pools is one case."""
        return {key: value for key, value in instance.items() if key != "split"}

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        attempt = _Attempt(instance or self._cases[0])
        return Session(observation=Observation(text=_OPENING), action_schema={"type": "null"}, state=attempt)

    def play(self, session: Session, access: ModelAccess) -> None:
        attempt: _Attempt = session.state
        with self._starting:
            turn_off_caches(self._caches)
        is_alone = self._runs_in == "worker"
        with contextlib.nullcontext() if self._runs_in == "command" else playing(access, is_alone=is_alone):
            attempt.outputs.append(self._resolve(self._agent(copy_of_case(attempt.case), access), attempt))

    def step(self, session: Session, action: Any) -> Receipt:
        attempt: _Attempt = session.state
        if not attempt.outputs:
            return Receipt(observation=session.observation, done=True, score=0)
        [output] = attempt.outputs
        case = WatchedCase(attempt.case)
        score, feedback = _read_score(self._resolve(self._score(case, output), attempt))
        # The case may hold private data, so the author is shown only the fields that the scorer read.
        if feedback is None and score < 1 and (read := case.fields_read()):
            feedback = f"The case was scored by {clip(legible(read), _SHOWN_CHARS)}"
        said = Observation(text=f"The agent returned: {clip(str(output), _SHOWN_CHARS)}")
        return Receipt(observation=said, done=True, success=score >= 1, score=score, feedback=feedback)

    def try_scorer(self, instance: JsonObject, other: JsonObject) -> ScorerTrial:
        def grade(case: JsonObject, output: Any) -> float:
            return _read_score(self._resolve(self._score(copy_of_case(case), output), _Attempt(case)))[0]

        return try_agent_scorer(self._score, grade, instance, other)

    def close(self, session: Session) -> None:
        if session.state.awaited and session.state.awaited.cancel():
            self._loop = None  # The abandoned agent may be blocking it.

    def _resolve(self, value: Any, attempt: _Attempt) -> Any:
        """Return `value`, awaiting it if needed. All calls share one event loop, as in the user's own program."""
        if not inspect.isawaitable(value):
            return value
        with self._starting:
            if (loop := self._loop) is None:
                loop = self._loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="trinity-agent", daemon=True).start()
        attempt.awaited = asyncio.run_coroutine_threadsafe(_awaited(value), loop)
        return attempt.awaited.result()

    def shut_down(self) -> None:
        self._caches.close()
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
        raise InvalidScore(
            f"score must return a bool, a number from 0 to 1, or one of those and feedback; it gave {result!r:.100}"
        )
    return float(score), None if feedback is None else clip(str(feedback), _FEEDBACK_CHARS)


def _sdk_variables(access: ModelAccess) -> dict[str, str]:
    """The environment variables that point the OpenAI and Anthropic SDKs at `access`, and that hold the rest of it."""
    environment = access.environment or access
    unproxied = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    return {
        "OPENAI_BASE_URL": access.base_url,
        "OPENAI_API_BASE": access.base_url,
        "OPENAI_API_KEY": access.api_key,
        "ANTHROPIC_BASE_URL": access.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": access.api_key,
        "TRINITY_AGENT_MODEL": access.model,
        "TRINITY_ENVIRONMENT_BASE_URL": environment.base_url,
        "TRINITY_ENVIRONMENT_API_KEY": environment.api_key,
        "TRINITY_ENVIRONMENT_MODEL": environment.model,
        # The OpenAI Agents SDK would upload each episode.
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "no_proxy": ",".join(dict.fromkeys(unproxied.split(","))),
    }


def _command_as_agent(command: Sequence[str]) -> AgentFunction:
    def run(case: JsonObject, access: ModelAccess) -> str:
        variables, line = os.environ | _sdk_variables(access), f"{legible(case)}\n"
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
        os.environ.update(_sdk_variables(access))
        return function(case, access)

    return run


def create_driver(options: Mapping[str, Any]) -> Driver:
    if not options:
        raise BadInput(
            "options: is empty; name cases, and a function or a command. (If trinity.optimize made this run, only "
            "that call has its agent.)"
        )
    given = read_options(AgentOptions, options)
    if given.command and given.function is None:
        if not shutil.which(given.command[0]):
            raise BadInput(f"options.command: there is no program {given.command[0]}")
        agent = _command_as_agent(given.command)
    elif given.function is not None and not given.command:
        hint = 'options.function must name a function, such as "./agent.py:agent"'
        os.environ.update({name: value for name, value in _sdk_variables(AT_IMPORT).items() if value})
        agent = _with_variables(load_user_function(given.function, hint))
    else:
        raise BadInput('options: name either function = "./agent.py:agent" or command = ["node", "agent.js"]')
    hint = 'options.score must name a function, such as "./agent.py:score"'
    score = load_user_function(given.score, hint) if given.score else None
    sources = [user_sources(name, Path()) for name in (given.function, given.score) if name]
    cases = read_cases(Path(given.cases), records=given.records, columns=given.columns)
    return OwnAgent(
        agent, cases, score, [sources, hashes_of_files(given.command or ())], "command" if given.command else "worker"
    )

"""Model-written code in the sandbox. Options: `source`, which defines `reset`, `step` and `routes`, and its settings.

The scorer of a data set is here too. Both hold their source as text in the task's options, and never import it.
"""

import ast
import asyncio
import contextlib
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import packages_distributions, version
from typing import Any

from pydantic import JsonValue

from trinity.adapters.coded import CodedWorld
from trinity.core.data import JsonObject, digest
from trinity.core.driver import Driver, Receipt, Route, Session
from trinity.core.errors import BadInput, TechnicalFailure
from trinity.sandbox.bubblewrap import package_folders
from trinity.sandbox.cells import LocalSandbox, SandboxedFunction, SandboxFault

_SECONDS, _MAX_SOURCE_CHARS = 10, 100_000
_SCORER_GUEST = """
import json
from trinity.sandbox.guest import compiled

def default_reference(answer, row):
    answer = row.get("solution") or answer
    return answer if answer is None or isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)

def run(inputs, carry):
    scorer = {"__name__": "scorer", "reference": default_reference}
    exec(compiled(inputs["source"]), scorer)
    if "reply" not in inputs:
        return scorer["reference"](inputs["answer"], inputs["fields"]), None
    return scorer["score"](inputs["reply"], inputs["answer"], inputs["fields"]), None
"""


def imported_packages(source: object) -> list[str]:
    """The packages that a source imports, outside the standard library. Raises BadInput if it is not Python."""
    if not isinstance(source, str) or len(source) > _MAX_SOURCE_CHARS:
        raise BadInput(f"its source must be Python code of at most {_MAX_SOURCE_CHARS:,} characters")
    try:
        nodes = [*ast.walk(ast.parse(source, "source"))]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadInput(f"its source is not Python: {error}") from None
    names = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return sorted({name.partition(".")[0] for name in names} - sys.stdlib_module_names)


def missing_packages(source: object) -> list[str]:
    """Those of its imports that the sandbox would not find."""
    return [name for name in imported_packages(source) if not PathFinder.find_spec(name, package_folders())]


def _required_packages(source: str) -> tuple[str, ...]:
    """What a sandbox has to preload for a source. Raises BadInput if a package is missing."""
    if missing := missing_packages(source):
        raise BadInput(
            f"its code imports {', '.join(missing)}, which is not installed. Trinity installs nothing: if you trust "
            "that package, install it into the Python that runs Trinity (not as an editable install)"
        )
    packages = imported_packages(source)
    draws = "gymnasium" in packages and not missing_packages("import pygame")  # It imports pygame only to render.
    return tuple(sorted({*packages, *["pygame"] * draws}))


@cache
def _drivers_sandbox(packages: tuple[str, ...]) -> tuple[LocalSandbox, asyncio.Runner]:
    """Drivers that import the same packages share a sandbox, since each of its workers holds them in memory."""
    return LocalSandbox(_SECONDS, preload=packages), asyncio.Runner()


def source_fingerprint(source: str) -> str:
    """A hash of the source, and of the versions of the packages that it imports."""
    owners = packages_distributions() if (packages := imported_packages(source)) else {}
    return digest([source, [version(owner) for name in packages for owner in owners.get(name, ())]])


class WrittenScorer:
    """Calls `score` and `reference`, each time in a new cell. A `case` holds the `answer` and the row's `fields`."""

    def __init__(self, source: str) -> None:
        sandbox = LocalSandbox(_SECONDS, preload=_required_packages(source))
        sandbox.precompiled |= {source, _SCORER_GUEST}
        self._source, self._call = source, SandboxedFunction(_SCORER_GUEST, sandbox)

    def reference(self, case: JsonObject) -> str | None:
        """A reply that should win, if the scorer can make one."""
        try:
            reply = self._call(case | {"source": self._source})
        except SandboxFault as fault:
            raise TechnicalFailure(f"the scorer {fault} when asked for a reference") from None
        if reply is not None and not isinstance(reply, str):
            raise TechnicalFailure(f"reference() must return text or None, and gave a {type(reply).__name__}")
        return reply

    def score(self, case: JsonObject, reply: str) -> tuple[float, str | None]:
        """The score, and why it is 0 if the scorer failed on the reply.

        That failure is the reply's, and so a loss, only if the scorer works on another reply to the same case.
        """
        try:
            return self._score(case, reply), None
        except SandboxFault as fault:
            why = f"The reply could not be read: its scorer {fault}."
        try:
            self._score(case, control := self.reference(case) or "")
        except SandboxFault as fault:
            raise TechnicalFailure(f"the scorer {fault}, even for the reference reply {control[:80]!r}") from None
        return 0.0, why

    def _score(self, case: JsonObject, reply: str) -> float:
        score = self._call(case | {"source": self._source, "reply": reply.strip()})
        if not isinstance(score, int | float) or not 0 <= score <= 1:
            raise SandboxFault(f"returned {str(score)[:40]} in place of a bool or a number from 0 to 1")
        return float(score)


class WrittenDriver(Driver):
    """Plays `options.source`, which has a coded world's three functions. The other options are its settings."""

    shares_process = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        source: Any = options.get("source")
        sandbox, self._loop = _drivers_sandbox(_required_packages(source))
        self._world = CodedWorld(source, sandbox, live=True)

    def fingerprint(self) -> str:
        return source_fingerprint(self._world.source)

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        stack, opening = contextlib.AsyncExitStack(), self._world.session(_settings(world), instance or {"seed": 0})
        live = self._loop.run(stack.enter_async_context(opening))
        return Session(observation=live.observation, action_schema=live.action_schema, state=(live, stack))

    def step(self, session: Session, action: Any) -> Receipt:
        receipt: Receipt = self._loop.run(session.state[0].step(action))
        return receipt

    def close(self, session: Session) -> None:
        self._loop.run(session.state[1].aclose())

    def initial_state(self, world: dict[str, Any], instance: dict[str, Any]) -> JsonValue:
        """Live state cannot be compared, so the solution stands for what the first observation hides."""
        self.close(session := self.reset(world, instance))
        solutions = [[*route.actions] for route in self.creator_audit_plan(world, instance) if route.kind == "solution"]
        return [session.observation.as_json(), session.action_schema, *solutions]

    def creator_audit_plan(self, world: dict[str, Any], instance: dict[str, Any]) -> Sequence[Route]:
        return self._loop.run(self._world.routes(_settings(world), instance))


def _settings(world: dict[str, Any]) -> JsonObject:
    return {name: value for name, value in world.items() if name != "source"}

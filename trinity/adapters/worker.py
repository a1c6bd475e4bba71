"""The process that a driver runs in, so that it may hang, crash, print or seed the global generators.

A run starts many of these, so this file imports as little as it can. Checks that need a large library, such as that of
action schemas, are left to the host.
"""

import atexit
import gc
import inspect
import itertools
import json
import os
import random
import sys
import threading
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import JsonValue, TypeAdapter
from pydantic_core import to_jsonable_python

from trinity.adapters.loading import load_driver, user_sources
from trinity.adapters.repeats import wording_hashes
from trinity.core import lifeline
from trinity.core.data import JsonObject, canonical, compact, digest
from trinity.core.driver import AgentTurn, Axis, Driver, ModelAccess, Observation, Question, Receipt, Route, Session
from trinity.core.errors import TechnicalFailure, TrinityError
from trinity.core.text import explain

T = TypeVar("T")

#: The driver's methods that take and return plain data, with the type that each must return.
_RETURN_TYPES: dict[str, Any] = {
    "instance_manifest": list[JsonObject],
    "reference_answer": JsonValue,
    "full_instance": JsonObject,
    "design_contract": list[Axis],
    "build_contract": str,
    "inspect": list[str],
    "validate_design": list[str],
    "materialize": JsonObject,
    "creator_audit_plan": list[Route],
}


@dataclass
class _OpenSession:
    session: Session
    #: The state of the `random` module after this episode's last call.
    random_state: Any
    #: The result of `_actions_of` that was last sent to the host.
    actions: str


class DriverServer:
    """Carries out the host's operations. Each is a name in `_RETURN_TYPES`, or a public method of this class."""

    def __init__(self, name: str, folder: Path, loaded: object = None) -> None:
        """`loaded` is the driver's module or factory. Without it, the first operation loads `name`."""
        self._name, self._folder, self._loaded = name, folder, loaded
        self._sources: dict[str, str] = {}
        self._drivers: dict[str, Driver] = {}
        self._sessions: dict[int, _OpenSession] = {}
        self._handles = itertools.count()

    def reply(self, operation: str, options: dict[str, Any], arguments: list[Any]) -> str:
        """Carry out an operation, and return its result or its error as a line of JSON."""
        try:
            return compact({"result": self._result(operation, options, arguments)})
        except BaseException as error:
            return compact({"error": _describe(error).encode(errors="replace").decode()})

    def describe(self, driver: Driver) -> object:
        fingerprint = digest([driver.fingerprint(), self._sources])
        return {"fingerprint": fingerprint, "sources": self._sources, "shares_process": bool(driver.shares_process)}

    def case_id(self, driver: Driver, world: dict[str, Any], instance: dict[str, Any]) -> str:
        return digest(driver.initial_state(world, instance))[:16]

    def repeats(self, driver: Driver, world: dict[str, Any], ignored: list[str], group: str | None) -> object:
        """Find the listed cases that repeat one another. The host reads the result as `RepeatedCases`."""
        cases, places = driver.load_benchmark(world) or (), dict[tuple[str, ...], int]()
        hashes = wording_hashes(driver._contents(cases), ignored, group) if cases else []
        by_case = {
            digest(case)[:16]: places.setdefault((*own,), len(places)) for case, own in zip(cases, hashes, strict=True)
        }
        return {"cases": by_case, "names": [*places]}

    def reset(self, driver: Driver, world: dict[str, Any], instance: dict[str, Any]) -> object:
        session = _expect(driver.reset(world, instance), Session, "reset")
        observation = _expect(session.observation, Observation, "Session.observation")
        actions, handle = _actions_of(session), next(self._handles)
        self._sessions[handle] = _OpenSession(session, random.getstate(), actions)
        return {"handle": handle, "observation": observation.as_json(), "actions": actions}

    def step(self, driver: Driver, handle: int, action: object, turn: JsonObject | None) -> object:
        opened = self._sessions[handle]
        session = opened.session
        session.agent_turn = AgentTurn.model_validate(turn) if turn else None
        if driver.shares_process:
            random.setstate(opened.random_state)  # Other episodes may have drawn from it since.
        receipt = _expect(driver.step(session, action), Receipt, "step")
        opened.random_state, session.observation = random.getstate(), receipt.observation
        if receipt.action_schema is not None:
            session.action_schema = receipt.action_schema
        # A driver changes its tools in the session, so the receipt does not show every change.
        earlier, opened.actions = opened.actions, _actions_of(session)
        changed = receipt.action_schema is not None or opened.actions != earlier
        return {"receipt": receipt.as_json(), "actions": opened.actions if changed else None}

    def close(self, driver: Driver, handle: int) -> None:
        driver.close(self._sessions.pop(handle).session)

    def play(self, driver: Any, handle: int, access: list[Any]) -> None:
        base_url, key, model, environment = access
        llm = ModelAccess(base_url, key, model, environment and ModelAccess(*environment))
        driver.play(self._sessions[handle].session, llm)

    def try_scorer(self, driver: Any, instance: JsonObject, other: JsonObject) -> object:
        return driver.try_scorer(instance, other).as_json()

    def open_resources(self, _: Driver) -> object:
        """Count the open files, threads and child processes, which an episode that does not clean up would leak."""
        gc.collect()
        children = (file.read_text().split() for file in Path("/proc/self/task").glob("*/children"))
        counts = {"open files": len([*Path("/dev/fd").iterdir()]), "threads": threading.active_count()}
        return counts | {"child processes": sum(map(len, children))}

    def _result(self, operation: str, options: dict[str, Any], arguments: list[Any]) -> object:
        if operation == "quit":
            atexit._run_exitfuncs()
            return None
        if self._loaded is None:
            self._loaded = load_driver(self._name, self._folder)
            self._sources = user_sources(self._name, self._folder)
        if operation == "catalogue":
            catalogue = getattr(inspect.getmodule(self._loaded), "catalogue", list)
            return {"entries": to_jsonable_python([*catalogue()]), "sources": self._sources}
        driver = self._driver(options)
        if operation not in _RETURN_TYPES:
            return getattr(self, operation)(driver, *arguments)
        result, validator = getattr(driver, operation)(*arguments), _validator_for(operation)
        return validator.dump_python(validator.validate_python(result), mode="json")

    def _driver(self, options: dict[str, Any]) -> Driver:
        """Tasks that name the same driver share its workers, and each set of options gets its own instance."""
        key = canonical(options)
        if key not in self._drivers:
            if not callable(create := getattr(self._loaded, "create_driver", self._loaded)):
                raise TrinityError(f"{self._name} must define create_driver(options), which returns its Driver")
            self._drivers[key] = _expect(create(options), Driver, "create_driver")
        return self._drivers[key]


@cache
def _validator_for(operation: str) -> TypeAdapter[Any]:
    return TypeAdapter(_RETURN_TYPES[operation])


def _actions_of(session: Session) -> str:
    """The session's action schema and tools as JSON text, which the host validates and joins into one schema."""
    return compact([session.action_schema, session.tools])


def _expect(value: Any, kind: type[T], source: str) -> T:
    if not isinstance(value, kind):
        raise TrinityError(f"{source} must give a {kind.__name__}, and gave a {type(value).__name__}")
    return value


def _describe(error: BaseException) -> str:
    """The error in one line, with the last place in the user's code that it passed through."""
    if isinstance(error, TrinityError | TechnicalFailure):
        return str(error)
    libraries = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return (explain(error) if isinstance(error, Exception) else repr(error)) + place


def main(name: str, folder: str, host: str) -> None:
    lifeline.follow(int(host))
    # The host's pipes move to other descriptors, so that the driver can neither read nor print into them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.chdir(folder)
    server, asking = DriverServer(name, Path(folder)), threading.Lock()

    def ask_host(question: Question) -> Any:
        with asking:
            print(compact({"ask": question.as_json()}), file=replies, flush=True)
            answer = json.loads(requests.readline())
        if "error" in answer:
            raise TrinityError(answer["error"])
        return answer["result"]

    Driver._host = ask_host
    try:
        for operation in itertools.chain.from_iterable(map(json.loads, requests)):
            print(server.reply(*operation), file=replies, flush=True)
    finally:
        lifeline.end_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

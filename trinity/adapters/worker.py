"""The process that a driver runs in. A driver may hang, crash, print or seed the global generators here."""

import atexit
import contextlib
import gc
import itertools
import json
import os
import random
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import JsonValue, TypeAdapter

from trinity.adapters.catalogue import Catalogue
from trinity.adapters.loading import catalogue_of, factory_of, load_driver, own_sources
from trinity.adapters.repeats import names_of
from trinity.adapters.scorer_trial import ScorerTrial
from trinity.core import lifeline
from trinity.core.data import JsonObject, canonical, compact, digest
from trinity.core.driver import AgentTurn, Axis, Driver, Observation, Question, Receipt, Route, Session
from trinity.core.errors import TrinityError
from trinity.core.network import ModelAccess
from trinity.core.text import explain
from trinity.core.tools import with_tools

T = TypeVar("T")
_SCHEMAS_KEPT = 1000

#: The driver's members that take and give plain data, with what each must return.
_MEMBERS: dict[str, TypeAdapter[Any]] = {
    "instance_manifest": TypeAdapter(list[JsonObject]),
    "reference_answer": TypeAdapter(JsonValue),
    "try_scorer": TypeAdapter(ScorerTrial),
    "full_instance": TypeAdapter(JsonObject),
    "design_contract": TypeAdapter(list[Axis]),
    "build_contract": TypeAdapter(str),
    "inspect": TypeAdapter(list[str]),
    "validate_design": TypeAdapter(list[str]),
    "materialize": TypeAdapter(JsonObject),
    "creator_audit_plan": TypeAdapter(list[Route]),
}


@dataclass
class _OpenSession:
    driver: Driver
    session: Session
    generator: Any
    #: The schema that was last sent to the host.
    schema: JsonObject


class Service:
    def __init__(self, name: str, folder: Path, loaded: object = None) -> None:
        self._name, self._folder, self._loaded = name, folder, loaded
        self._sources: dict[str, str] = {}
        self._drivers: dict[str, Driver] = {}
        self._episodes: dict[int, _OpenSession] = {}
        self._handles = itertools.count()
        self._schemas: dict[str, JsonObject] = {}

    def reply(self, operation: str, options: dict[str, Any], arguments: list[Any]) -> str:
        """Carry out an operation, and return its result or its error as a line of JSON."""
        try:
            return compact({"result": self.answer(operation, options, arguments)})
        except BaseException as error:
            return compact({"error": _describe(error).encode(errors="replace").decode()})

    def answer(self, operation: str, options: dict[str, Any], arguments: list[Any]) -> object:
        if operation == "quit":
            atexit._run_exitfuncs()
            return None
        if self._loaded is None:
            self._loaded = load_driver(self._name, self._folder)
            self._sources = own_sources(self._name, self._folder)
        if operation == "catalogue":
            return Catalogue.model_validate({"entries": catalogue_of(self._loaded), "sources": self._sources}).as_json()
        driver = self._driver(options)
        if adapter := _MEMBERS.get(operation):
            result = adapter.validate_python(getattr(driver, operation)(*arguments))
            return adapter.dump_python(result, mode="json")
        return getattr(self, operation)(driver, *arguments)

    def describe(self, driver: Driver) -> object:
        fingerprint = digest([driver.fingerprint(), self._sources])
        return {"fingerprint": fingerprint, "sources": self._sources, "shares_process": bool(driver.shares_process)}

    def case_id(self, driver: Driver, world: dict[str, Any], instance: dict[str, Any]) -> str:
        return digest(driver.initial_state(world, instance))[:16]

    def repeats(self, driver: Driver, world: dict[str, Any], ignored: list[str], group: str | None) -> object:
        """Find the listed cases that repeat one another. The host reads the result as `RepeatedCases`."""
        cases, places = driver.load_benchmark(world) or (), dict[tuple[str, ...], int]()
        names = names_of(driver._contents(cases), ignored, group) if cases else []
        by_case = {
            digest(case)[:16]: places.setdefault((*own,), len(places)) for case, own in zip(cases, names, strict=True)
        }
        return {"cases": by_case, "names": [*places]}

    def reset(self, driver: Driver, world: dict[str, Any], instance: dict[str, Any]) -> object:
        session = _expect(driver.reset(world, instance), Session, "reset")
        observation = _expect(session.observation, Observation, "Session.observation")
        schema, handle = self._schema_of(session), next(self._handles)
        self._episodes[handle] = _OpenSession(driver, session, random.getstate(), schema)
        return {"handle": handle, "observation": observation.as_json(), "action_schema": schema}

    def step(self, _: Driver, handle: int, action: object, turn: JsonObject | None) -> object:
        with self._resumed(handle) as episode:
            episode.session.agent_turn = AgentTurn.model_validate(turn) if turn else None
            receipt = _expect(episode.driver.step(episode.session, action), Receipt, "step")
        episode.session.observation = receipt.observation
        if receipt.action_schema is not None:
            episode.session.action_schema = receipt.action_schema
        # A driver changes its tools in the session itself.
        earlier, episode.schema = episode.schema, self._schema_of(episode.session)
        changed = receipt.action_schema is not None or episode.schema != earlier
        return receipt.as_json() | {"action_schema": episode.schema if changed else None}

    def play(self, driver: Any, handle: int, access: list[str]) -> None:
        driver.play(self._episodes[handle].session, ModelAccess(*access))

    def holdings(self, _: Driver) -> object:
        """Count the open files, threads and child processes, which an episode that does not clean up would leak."""
        gc.collect()
        children = (file.read_text().split() for file in Path("/proc/self/task").glob("*/children"))
        counts = {"open files": len([*Path("/dev/fd").iterdir()]), "threads": threading.active_count()}
        return counts | {"child processes": sum(map(len, children))}

    def close(self, _: Driver, handle: int) -> None:
        episode = self._episodes.pop(handle)
        episode.driver.close(episode.session)

    @contextlib.contextmanager
    def _resumed(self, handle: int) -> Iterator[_OpenSession]:
        """Episodes that share this process each keep their own state of the `random` module."""
        episode = self._episodes[handle]
        if episode.driver.shares_process:
            random.setstate(episode.generator)
        yield episode
        episode.generator = random.getstate()

    def _driver(self, options: dict[str, Any]) -> Driver:
        key = canonical(options)
        if key not in self._drivers:
            self._drivers[key] = _expect(factory_of(self._loaded, self._name)(options), Driver, "create_driver")
        return self._drivers[key]

    def _schema_of(self, session: Session) -> JsonObject:
        """Return the session's full action schema. Cached, since checking one takes longer than most steps."""
        if (key := compact([session.action_schema, session.tools])) not in self._schemas:
            if len(self._schemas) > _SCHEMAS_KEPT:
                self._schemas.clear()
            try:
                self._schemas[key] = with_tools(*json.loads(key))
            except ValueError as error:
                raise TrinityError(str(error)) from None
        return self._schemas[key]


def _expect(value: Any, kind: type[T], source: str) -> T:
    if not isinstance(value, kind):
        raise TrinityError(f"{source} must give a {kind.__name__}, and gave a {type(value).__name__}")
    return value


def _describe(error: BaseException) -> str:
    if isinstance(error, TrinityError):
        return str(error)
    ours = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return (explain(error) if isinstance(error, Exception) else repr(error)) + place


def main(name: str, folder: str, host: str) -> None:
    lifeline.follow(int(host))
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.chdir(folder)
    service = Service(name, Path(folder))
    asking = threading.Lock()

    def ask_host(question: Question) -> Any:
        with asking:
            print(compact({"ask": question.as_json()}), file=replies, flush=True)
            answer = json.loads(requests.readline())
        if "error" in answer:
            raise TrinityError(answer["error"])
        return answer["result"]

    Driver._host = ask_host
    try:
        for order in itertools.chain.from_iterable(map(json.loads, requests)):
            print(service.reply(*order), file=replies, flush=True)
    finally:
        lifeline.end_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

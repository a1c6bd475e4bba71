"""The embedded model behind the `Model` interface: calls wait on the event loop while one thread computes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from trinity.core.data import clip, explain
from trinity.core.model import ProviderError, Reply, Request

if TYPE_CHECKING:
    from trinity.models.local.engine import Engine
    from trinity.models.local.generation import Generation

# A pass for one sequence costs almost as much as a pass for eight, so callers get a moment to catch up.
_GATHER_SECONDS = 0.02


class LocalModel:
    def __init__(self, name: str) -> None:
        self._name = name
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="trinity-local")
        self._waiting: list[tuple[Request, asyncio.Future[Reply]]] = []
        self._running: dict[Generation, asyncio.Future[Reply]] = {}
        self._engine: Engine | None = None
        self._pump: asyncio.Task[None] | None = None

    async def complete(self, request: Request) -> Reply:
        answer: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, answer))
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._serve())
        return await answer

    async def close(self) -> None:
        if self._pump is not None:
            self._pump.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            engine = self._engine = self._engine or await loop.run_in_executor(self._thread, self._load)
            while self._waiting or self._running:
                if not self._running:
                    await asyncio.sleep(_GATHER_SECONDS)
                self._admit(engine)
                if unfinished := [generation for generation in self._running if not generation.finished]:
                    await loop.run_in_executor(self._thread, engine.advance, unfinished)
                self._deliver()
        except Exception as error:
            self._engine = None  # A pass that broke off leaves slots without their keys and values.
            failure = ProviderError("fatal", f"cannot run {self._name}: {clip(explain(error), 400)}")
            for answer in [*self._running.values(), *(answer for _, answer in self._waiting)]:
                if not answer.done():
                    answer.set_exception(failure)
            self._waiting, self._running = [], {}

    def _load(self) -> "Engine":
        from trinity.models.local import engine, weights

        return engine.Engine(*weights.load(self._name))

    def _admit(self, engine: "Engine") -> None:
        for request, answer in self._waiting:
            if not answer.done():
                try:
                    self._running[engine.begin(request)] = answer
                except ProviderError as error:
                    answer.set_exception(error)
        self._waiting = []

    def _deliver(self) -> None:
        for generation, answer in list(self._running.items()):
            if generation.finished and not answer.done():
                answer.set_result(generation.reply())
            if answer.done():
                del self._running[generation]

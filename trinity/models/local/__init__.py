"""The embedded model's callers wait on the event loop, while one thread computes their work in batches.

Torch and the weights load at the first call.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeVar

from trinity.config.model import ModelConfig
from trinity.core.errors import require_extra
from trinity.core.model import ProviderError, Reply, Request
from trinity.core.text import clip, explain
from trinity.models.providers import ProviderContext

Asked = TypeVar("Asked", contravariant=True)
Result = TypeVar("Result")

#: A pass for one sequence costs almost as much as a pass for eight, so an idle engine waits this long for more.
_GATHER_SECONDS = 0.02
#: Each pass uses every core, so the passes of several models take turns.
_THREAD = ThreadPoolExecutor(max_workers=1, thread_name_prefix="trinity-local")


class BatchEngine(Protocol[Asked]):
    def begin(self, asked: Asked, /) -> Any:
        """Return a sequence, which has `finished` and `result()`. Raises ProviderError."""

    def advance(self, unfinished: list[Any], /) -> None: ...


class Batcher(Generic[Asked, Result]):
    """Runs an engine for as long as there are calls. A new call joins the next pass."""

    def __init__(self, name: str, load: Callable[[], BatchEngine[Asked]]) -> None:
        self._name, self._load = name, load
        self._waiting: list[tuple[Asked, asyncio.Future[Result]]] = []
        self._running: dict[Any, asyncio.Future[Result]] = {}
        self._engine: BatchEngine[Asked] | None = None
        self._serving: asyncio.Task[None] | None = None

    async def complete(self, asked: Asked) -> Result:
        answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((asked, answer))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await answer

    async def close(self) -> None:
        if self._serving is not None:
            self._serving.cancel()

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            engine = self._engine = self._engine or await loop.run_in_executor(_THREAD, self._load)
            while self._waiting or self._running:
                if not self._running:
                    await asyncio.sleep(_GATHER_SECONDS)
                self._admit(engine)
                if unfinished := [each for each in self._running if not each.finished]:
                    await loop.run_in_executor(_THREAD, engine.advance, unfinished)
                self._deliver()
        except Exception as error:
            self._engine = None  # A pass that broke off leaves slots without their keys and values.
            failure = ProviderError("fatal", f"cannot run {self._name}: {clip(explain(error), 400)}")
            for answer in [*self._running.values(), *(answer for _, answer in self._waiting)]:
                if not answer.done():
                    answer.set_exception(failure)
            self._waiting, self._running = [], {}

    def _admit(self, engine: BatchEngine[Asked]) -> None:
        for asked, answer in self._waiting:
            if not answer.done():
                try:
                    self._running[engine.begin(asked)] = answer
                except ProviderError as error:
                    answer.set_exception(error)
        self._waiting = []

    def _deliver(self) -> None:
        for sequence, answer in list(self._running.items()):
            if sequence.finished and not answer.done():
                answer.set_result(sequence.result())
            if answer.done():
                del self._running[sequence]


class LocalModel(Batcher[Request, Reply]):
    def __init__(self, config: ModelConfig, context: ProviderContext) -> None:
        require_extra("The local provider", "local")

        def load() -> BatchEngine[Request]:
            from trinity.models.local import engine, weights

            return engine.Engine(*weights.load(config.model, context.adapter.read() if context.adapter else None))

        super().__init__(config.model, load)


class LocalReader(Batcher[str | None, Any]):
    """Gives a text's hidden state as an array, and for None the singular directions. See `HiddenStates`."""

    def __init__(self, name: str) -> None:
        def load() -> BatchEngine[str | None]:
            from trinity.models.local import engine, weights

            return engine.HiddenStates(*weights.load(name))

        super().__init__(name, load)

"""The embedded model with a file of its replies. It is greedy, so arms that send one request would get one reply."""

import asyncio
import json
from pathlib import Path
from unittest import mock

from trinity.core.data import digest
from trinity.core.model import Reply
from trinity.models.local import engine
from trinity.models.local.model import LocalModel

#: Room for the model's whole context, so that none of GEPA's long prompts is refused.
mock.patch.object(engine, "_CPU_SLOTS", 16_384).start()


class Remembering:
    """It saves time only: every arm is charged for every call that it makes."""

    def __init__(self, name: str, file: Path):
        self._model, self._file, self._asked = LocalModel(name), file, {}
        lines = file.read_text().splitlines() if file.exists() else []
        self._known = {key: Reply.model_validate(reply) for key, reply in map(json.loads, lines)}

    async def complete(self, request):
        key = digest(request.model_dump(mode="json", exclude={"address", "turn"}))
        async with self._asked.setdefault(key, asyncio.Lock()):
            if key not in self._known:
                self._known[key] = await self._model.complete(request)
                with self._file.open("a") as file:
                    print(json.dumps([key, self._known[key].as_json()]), file=file)
        return self._known[key]

    async def close(self):
        await self._model.close()

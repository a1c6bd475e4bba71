import asyncio
import contextlib

from trinity.ledger.journal import Artifacts
from trinity.ledger.writer import Writer


def test_an_artifact_can_be_read_both_before_and_after_it_is_durable(tmp_path):
    async def work():
        async with contextlib.aclosing(Writer.open(tmp_path)) as ledger:
            name = ledger.put(b"a picture")
            queued = Artifacts(ledger=ledger).get(name)
            await ledger.commit()
            return queued, Artifacts(ledger=ledger).get(name), ledger.holds("0" * 64)

    assert asyncio.run(work()) == (b"a picture", b"a picture", False)

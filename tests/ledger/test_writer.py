import asyncio
import contextlib

from trinity.ledger.journal import Artifacts
from trinity.ledger.reader import reading
from trinity.ledger.writer import Writer


def test_an_artifact_can_be_read_both_before_and_after_it_is_durable(tmp_path):
    async def work():
        async with contextlib.aclosing(Writer.open(tmp_path)) as ledger:
            name = ledger.put(b"a picture")
            queued = Artifacts(ledger=ledger).get(name)
            await ledger.commit()
            return queued, Artifacts(ledger=ledger).get(name), ledger.holds("0" * 64)

    assert asyncio.run(work()) == (b"a picture", b"a picture", False)


def test_a_second_interrupt_does_not_leave_the_ledger_open(tmp_path):
    async def work():
        (ledger := Writer.open(tmp_path)).append("note", {})
        ledger.commit_soon()
        closing = asyncio.create_task(ledger.aclose())
        await asyncio.sleep(0)
        closing.cancel()
        await asyncio.wait([closing])
        with reading(tmp_path) as again:
            return [event.kind for event in again.events()]

    assert asyncio.run(work()) == ["note"]

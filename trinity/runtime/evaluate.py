"""Scoring harnesses on cases. All training and testing goes through `evaluate`."""

from collections.abc import Iterable, Sequence

from trinity.core.concurrency import together
from trinity.core.errors import Outage
from trinity.core.model import Address
from trinity.core.notices import NoticePart
from trinity.harness.module import Harness
from trinity.ledger.records.episodes import Episode
from trinity.runtime.context import Context
from trinity.runtime.player import EpisodeSpec
from trinity.runtime.score_table import ScoreTable


async def evaluate(context: Context, address: Address, harness: Harness, cases: Iterable[EpisodeSpec]) -> list[Episode]:
    """Play each case with the harness, and return the scored episodes in the same order.

    An episode that is on record under `address` is not played again.
    """
    return await together(context.player.play(address, harness, case) for case in cases)


async def compare(
    context: Context, address: Address, harnesses: Sequence[Harness], cases: Sequence[EpisodeSpec]
) -> ScoreTable:
    """Evaluate each harness on the same cases, interleaved so that a change in the service affects all alike."""
    work = (context.player.play(address, harness, case) for case in cases for harness in harnesses)
    return _table(harnesses, await together(work))


async def run_batch(
    context: Context, name: str, harnesses: Sequence[Harness], cases: Sequence[EpisodeSpec], kept: int | None = None
) -> ScoreTable:
    """Like `compare`, for episodes that nothing else in the stage depends on. Shows progress under `name`.

    Only the first `kept` cases are returned. The others are recorded, and then take no memory.
    """

    async def play(place: int, harness: Harness) -> Episode | None:
        episode = await context.player.play(context.address, harness, cases[place], retry_failed=True)
        context.watchdog.played(episode)
        context.progress.advance()
        return episode if kept is None or place < kept else None

    work = (play(place, harness) for place in range(len(cases)) for harness in harnesses)
    return _table(harnesses, [*filter(None, await context.tracker.task(name, lambda: together(work)))])


def _table(harnesses: Sequence[Harness], episodes: list[Episode]) -> ScoreTable:
    return ScoreTable({harness.id: episodes[place :: len(harnesses)] for place, harness in enumerate(harnesses)})


def require_some_scored(what: str, arms: Sequence[Sequence[Episode]], remedy: NoticePart = "") -> None:
    """Raise Outage if failures left no case scored in every arm and trial, so that the stage stays open."""
    failed = [episode for arm in arms for episode in arm if not episode.scored]
    if failed and {(each.task, each.case.id) for each in failed} >= {(each.task, each.case.id) for each in arms[0]}:
        raise Outage(f"No {what} could be played: {failed[0].reason}.", remedy)

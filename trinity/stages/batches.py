"""Playing all of a stage's episodes for one task, where nothing else in the stage depends on how they end."""

from collections.abc import Sequence

from trinity.core.concurrency import together
from trinity.core.errors import Outage
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.runtime.player import Match


async def play_batch(context: Context, name: str, matches: Sequence[Match], kept: int | None = None) -> list[Episode]:
    """The episodes, or only the first `kept` of them: the others are recorded, and then take no memory."""

    async def play(place: int) -> Episode | None:
        episode = await context.player.play(context.address, matches[place], retry_failed=True)
        context.watchdog.played(episode)
        context.progress.advance()
        return episode if kept is None or place < kept else None

    played = await context.tracker.task(name, lambda: together(map(play, range(len(matches)))))
    return [*filter(None, played)]


def require_some_scored(what: str, arms: Sequence[Sequence[Episode]], remedy: str = "") -> None:
    """Keep the stage open unless some case was scored in every arm, so that its failures can be tried again."""
    failed = [episode for arm in arms for episode in arm if not episode.scored]
    if failed and not any(all(episode.scored for episode in case) for case in zip(*arms, strict=True)):
        raise Outage(f"No {what} could be played: {failed[0].reason}. {remedy}".strip())

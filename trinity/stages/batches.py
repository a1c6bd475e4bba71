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
        context.progress.advance()
        return episode if kept is None or place < kept else None

    played = await context.tracker.task(name, lambda: together(map(play, range(len(matches)))))
    return [*filter(None, played)]


def require_some_scored(episodes: Sequence[Episode]) -> None:
    """A stage in which everything failed stays open, so that it can be tried again."""
    if episodes and not any(episode.scored for episode in episodes):
        raise Outage(f"No episode could be played: {episodes[0].reason}.")

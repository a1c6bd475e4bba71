"""Playing all of a stage's episodes for one task, where nothing else in the stage depends on how they end."""

from collections.abc import Iterable, Sequence

from trinity.core.concurrency import together
from trinity.core.errors import TrinityError
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.runtime.player import Match


async def play_batch(context: Context, name: str, matches: Iterable[Match]) -> list[Episode]:
    async def play(match: Match) -> Episode:
        episode = await context.player.play(context.address, match, retry_failed=True)
        context.progress.advance()
        return episode

    return await context.tracker.task(name, lambda: together(map(play, matches)))


def require_some_scored(episodes: Sequence[Episode]) -> None:
    """A stage in which everything failed stays open, so that it can be tried again."""
    if episodes and not any(episode.scored for episode in episodes):
        raise TrinityError(
            f"No episode could be played: {episodes[0].reason}.\nMend that, then run the same command to go on."
        )

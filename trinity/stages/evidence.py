"""Episodes as an author reads them. It cites steps by reference and the host resolves them, so no quote is invented."""

from collections.abc import Sequence

from trinity.core.data import JsonObject, Record, clip, compact
from trinity.core.schemas import one_of
from trinity.runtime.episode import Episode, Step

_LEAST_STEP_CHARS, _LEAST_EPISODE_CHARS = 100, 200


class Quote(Record):
    #: The episode's address.
    episode: str
    step: int
    text: str


class Evidence:
    """As many of the episodes as fit in about `chars` characters. A long one keeps its first and last steps."""

    def __init__(self, episodes: Sequence[Episode], chars: int) -> None:
        assert all(episode.pool in ("practice", "world") for episode in episodes), "only practice may be shown"
        self.quotes: dict[str, Quote] = {}
        lines: list[str] = []
        for number, episode in enumerate(episodes, 1):
            left = chars - sum(map(len, lines))
            if lines and left < _LEAST_EPISODE_CHARS:
                break
            room = max(left // (len(episodes) - number + 1), min(left, 2 * _LEAST_EPISODE_CHARS))
            lines += self._tell(number, episode, room)
        self.text = "\n".join(lines)

    def reference(self) -> JsonObject:
        """The schema of a citation."""
        return one_of(self.quotes)

    def _tell(self, number: int, episode: Episode, room: int) -> list[str]:
        texts = {index: _step_text(step) for index, step in enumerate(episode.steps, 1)}
        if sum(map(len, texts.values())) > room:
            most = max(room // _LEAST_STEP_CHARS, 2)
            shown = [index for index in texts if index <= (most + 1) // 2 or index > len(texts) - most // 2]
            share = _fair_share([len(texts[index]) for index in shown], room)
            texts = {index: clip(texts[index], share) for index in shown}
        lines = []
        for index, text in texts.items():
            self.quotes[f"{number}.{index}"] = Quote(episode=episode.address, step=index, text=text)
            lines.append(f"[{number}.{index}] {text}")
        return [*lines, f"Episode {number} was {episode.outcome}."]


def failures(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.outcome == "lost" and episode.steps]


def _step_text(step: Step) -> str:
    seen, decision = step.observation, step.decision
    parts = [seen.text, "" if seen.data is None else compact(seen.data), *["(an image)"] * len(seen.images)]
    parts += [f"Note: {note.text}" for note in decision.notes + decision.vetoes]
    parts += [f"Agent: {compact(decision.action)}." if decision.problem is None else "Agent: (no valid action)."]
    return " ".join(" ".join([*parts, step.feedback or ""]).split())


def _fair_share(lengths: list[int], room: int) -> int:
    """The length to cut at, such that short texts stay whole and long ones share the rest."""
    for done, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - done)):
            return share
        room -= length
    return max(lengths)

"""Episodes as text for an author, who cites steps by their numbers and so cannot invent a quote."""

from collections.abc import Sequence

from trinity.core.data import legible
from trinity.core.text import clip, one_line
from trinity.ledger.records.episodes import Episode, Quote, Step

_LEAST_STEP_CHARS, _LEAST_EPISODE_CHARS = 100, 200
_LEAD_UP_STEPS = 3


class Evidence:
    """Shows as many episodes as fit in about `chars` characters. A long episode keeps its first and last steps.

    With `exact`, each text is shown as JSON, for an author whose code has to parse it. Up to `images` images are
    collected, to be sent with the prompt. Turn `schemas` off if the prompt already states the action schema.
    """

    def __init__(
        self, episodes: Sequence[Episode], chars: int, *, exact: bool = False, images: int = 0, schemas: bool = True
    ) -> None:
        assert all(episode.pool in ("practice", "world") for episode in episodes), "only practice may be shown"
        self._exact, self._most_images, self._schemas = exact, images, schemas
        #: The steps that are shown, by their reference, such as "2.3" for step 3 of episode 2.
        self.quotes: dict[str, Quote] = {}
        self._episodes = {episode.address: episode for episode in episodes}
        #: The hashes of the images to send.
        self.images: list[str] = []
        lines: list[str] = []
        for number, episode in enumerate(episodes, 1):
            left = chars - sum(map(len, lines))
            if lines and left < _LEAST_EPISODE_CHARS:
                break
            allowed = max(left // (len(episodes) - number + 1), min(left, 2 * _LEAST_EPISODE_CHARS))
            # Each of the first episodes gets a picture before any gets a second.
            lines += self._episode_lines(number, episode, allowed, len(self.images) + max(images // len(episodes), 1))
        self.text = "\n".join(lines)

    def resolve(self, references: Sequence[str]) -> tuple[Quote, ...]:
        return tuple(self.quotes[reference] for reference in dict.fromkeys(references))

    def lead_up(self, reference: str) -> tuple[str, ...]:
        """Return the episode's first step, and the last few steps that were shown before the cited one."""
        cited = self.quotes[reference]
        earlier = [
            each.text for each in self.quotes.values() if each.episode == cited.episode and each.step < cited.step
        ]
        return (*earlier[:1], *earlier[1:][-_LEAD_UP_STEPS:])

    def cited(self, reference: str) -> tuple[Episode, int]:
        """Return the episode and the step number that a reference cites."""
        return self._episodes[self.quotes[reference].episode], self.quotes[reference].step

    def _episode_lines(self, number: int, episode: Episode, chars: int, images: int) -> list[str]:
        steps = (step if self._schemas else step.model_copy(update={"action_schema": None}) for step in episode.steps)
        texts = {index: (exact_text if self._exact else _step_text)(step) for index, step in enumerate(steps, 1)}
        if sum(len(f"[{number}.{index}] {text}") for index, text in texts.items()) > chars:
            most = max(chars // _LEAST_STEP_CHARS, 2)
            shown = [index for index in texts if index <= (most + 1) // 2 or index > len(texts) - most // 2]
            share = _fair_share([len(texts[index]) for index in shown], chars)
            texts = {index: clip(texts[index], share) for index in shown}
        where = "a practice world for " if episode.pool == "world" else ""
        lines = [f"Episode {number}, of {where}the task {episode.task}:"] if self._exact else []
        for index, text in texts.items():
            self.quotes[f"{number}.{index}"] = Quote(episode=episode.address, step=index, text=text)
            pointers = attach(episode.steps[index - 1], self.images, min(images, self._most_images))
            lines.append(f"[{number}.{index}] {text}{pointers}")
        why = f": {clip(episode.reason, 300)}" if self._exact and not episode.won else ""
        fate = f"was {episode.outcome}" if episode.grade is None else f"scored {episode.grade:.0%} of the best score"
        return [*lines, f"Episode {number} {fate}{why}."]


def attach(step: Step, images: list[str], most: int) -> str:
    """Add the step's images to a prompt's `images`, up to `most` in all. Return the text that names them."""
    new = step.observation.images[: max(most - len(images), 0)]
    images += new
    return "".join(f" (See image {len(images) - back}.)" for back in reversed(range(len(new))))


def failures(episodes: Sequence[Episode]) -> list[Episode]:
    """Return the episodes that were lost, or whose graded score is below the maximum."""
    return [episode for episode in episodes if episode.scored and episode.value < 1 and episode.steps]


def _step_text(step: Step) -> str:
    """Show a step as one line of prose, for a small model."""
    seen, decision = step.observation, step.decision
    parts = [seen.text, "" if seen.data is None else legible(seen.data), *["(an image)"] * len(seen.images)]
    parts += [f"Note: {note.text}" for note in decision.remarks]
    parts += [
        f"Agent: {legible(decision.action)}." if decision.problem is None else f"Agent: (invalid: {decision.problem})."
    ]
    return one_line(" ".join([*parts, step.feedback or ""]))


def exact_text(step: Step) -> str:
    """Show a step with its texts as JSON, so that line breaks and spaces can be seen."""
    seen, decision = step.observation, step.decision
    parts = [f"text={legible(seen.text)}"]
    parts += [] if seen.data is None else [f"data={legible(seen.data)}"]
    parts += [f"images={len(seen.images)}"] if seen.images else []
    parts += [] if step.action_schema is None else [f"action_schema={legible(step.action_schema)}"]
    for note in decision.remarks:
        asked = "" if note.query is None else f"({legible(note.query)})"
        parts.append(f"{note.module}{asked} said {legible(note.text)}")
    parts += [f"said={legible(decision.turn.text)}"] if decision.turn and decision.turn.text else []
    parts.append(f"action={legible(decision.action)}" if decision.problem is None else "no valid action")
    return " | ".join([*parts, f"feedback={legible(step.feedback)}"] if step.feedback else parts)


def _fair_share(lengths: list[int], chars: int) -> int:
    """Return the length to clip texts to, so that short ones stay whole and long ones share the rest of `chars`."""
    for done, length in enumerate(sorted(lengths)):
        if length > (share := chars // (len(lengths) - done)):
            return share
        chars -= length
    return max(lengths)

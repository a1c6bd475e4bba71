"""Scoring harnesses on cases. All training and testing goes through `evaluate`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from trinity.core.concurrency import together
from trinity.core.errors import Outage
from trinity.core.model import Address
from trinity.core.notices import NoticePart
from trinity.harness.module import Harness
from trinity.ledger.journal import Journal
from trinity.ledger.records.episodes import Episode
from trinity.runtime.context import Context
from trinity.runtime.player import EpisodeSpec

#: Scores that differ only by the noise of floating point are equal.
_DIGITS = 9
#: The episodes of two harnesses on one case.
EpisodePair = tuple[Episode, Episode]


@dataclass(frozen=True)
class ScoreTable:
    #: By the harness's hash. Every row has the same cases, in the same order.
    rows: Mapping[str, list[Episode]]

    def __getitem__(self, harness: Harness) -> list[Episode]:
        return self.rows[harness.id]

    def pairs(self, old: Harness, new: Harness) -> list[EpisodePair]:
        return list(zip(self[old], self[new], strict=True))


def total(episodes: Iterable[Episode]) -> float:
    """The sum of their values: for a task that counts wins, the number of wins."""
    return round(sum(episode.value for episode in episodes), _DIGITS)


def trials_by_case(episodes: Iterable[Episode]) -> dict[str, list[Episode]]:
    """Group episodes by case, leaving out the cases in which any trial was a technical failure."""
    cases = defaultdict(list)
    for episode in episodes:
        cases[episode.case.id].append(episode)
    return {case: trials for case, trials in cases.items() if all(each.scored for each in trials)}


def case_scores(episodes: Iterable[Episode]) -> dict[str, float]:
    """Each case's mean over its trials. A single win or loss stays a bool."""
    return {
        case: fmean(each.value for each in trials) if len(trials) > 1 else trials[0].value
        for case, trials in trials_by_case(episodes).items()
    }


def episode_bill(journal: Journal, episode: str) -> float | None:
    """What the replies of the episode at this address cost, shared ones included. None if a price is unknown."""
    prices = [reply["usd"] for reply in journal.below("reply", episode) if "/role=environment" not in reply["address"]]
    return None if None in prices else math.fsum(prices)


def difference(pair: EpisodePair) -> float | None:
    """How much better the second did. None for a pair that a technical failure leaves out.

    A fault in the second alone may be its harness's doing, so it forfeits what the first scored.
    """
    before, after = pair
    return round(after.value - before.value, _DIGITS) if before.scored and (after.scored or before.value) else None


def ignored_rise(pairs: Sequence[EpisodePair]) -> str | None:
    """Describe a rise in most of the scores that did not count, since they are not the objective."""
    scores = [(old.score, new.score) for old, new in pairs if old.score is not None and new.score is not None]
    unseen = [(old, new) for old, new in pairs if old.value == new.value and (new.score or 0) > (old.score or 0)]
    if not scores or 2 * len(unseen) <= len(pairs):
        return None
    before, after = map(fmean, zip(*scores, strict=True))
    return f"raised the mean score from {before:.3g} to {after:.3g}" if after > before else None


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
    episodes = await together(work)
    return ScoreTable({harness.id: episodes[place :: len(harnesses)] for place, harness in enumerate(harnesses)})


async def run_batch(
    context: Context, name: str, harnesses: Sequence[Harness], cases: Sequence[EpisodeSpec], kept: int | None = None
) -> ScoreTable:
    """Like `compare`, for episodes that nothing else in the stage depends on. Shows progress under `name`.

    Only the first `kept` cases are returned. The others are recorded, and then take no memory.
    """
    rows = await run_side_by_side(name, [Entrant(context, harness, cases) for harness in harnesses], kept)
    return ScoreTable({harness.id: row for harness, row in zip(harnesses, rows, strict=True)})


@dataclass(frozen=True)
class Entrant:
    """A harness with the agent and the models that it runs on, which are its context's, and the cases to play."""

    context: Context
    harness: Harness
    cases: Sequence[EpisodeSpec]


async def run_side_by_side(name: str, entrants: Sequence[Entrant], kept: int | None = None) -> list[list[Episode]]:
    """Like `run_batch`, where each harness may have its own agent. Returns each entrant's episodes."""

    async def play(place: int, entrant: Entrant, is_first: bool) -> Episode | None:
        context = entrant.context
        episode = await context.player.play(context.address, entrant.harness, entrant.cases[place], retry_failed=True)
        if is_first:
            context.watchdog.played(episode)
            context.progress.advance()
        return episode if kept is None or place < kept else None

    tasks = {each.context: each.cases[0].task for each in entrants if each.cases}

    async def play_all(is_first: bool = True) -> list[Episode | None]:
        places = range(len(entrants[0].cases))
        episodes = await together(play(place, each, is_first) for place in places for each in entrants)
        # An agent may show a second model name late. The episodes that gave its first to the actor are then void.
        void = [context.player.agents.settle(task) for context, task in tasks.items()]
        return await play_all(False) if any(void) else episodes

    episodes = [*filter(None, await entrants[0].context.tracker.task(name, play_all))]
    for context, task in tasks.items():
        if merged := context.player.agents.merged_names(task):
            await context.warn(
                context.address.at(task=task.id, about="names"),
                f"The agent asks for {', '.join(merged)}, and the actor answers them all, since it has no service at "
                "which to ask for another model. To keep them apart, give each of the others a table of its own.",
            )
    return [episodes[place :: len(entrants)] for place in range(len(entrants))]


def require_some_scored(what: str, arms: Sequence[Sequence[Episode]], remedy: NoticePart = "") -> None:
    """Raise Outage if failures left no case scored in every arm and trial, so that the stage stays open."""
    failed = [episode for arm in arms for episode in arm if not episode.scored]
    if failed and {(each.task, each.case.id) for each in failed} >= {(each.task, each.case.id) for each in arms[0]}:
        raise Outage(f"No {what} could be played: {failed[0].reason}.", remedy)

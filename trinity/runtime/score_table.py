"""Scores by harness and case. The gate, the router's records and the sealed test all read these."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from trinity.harness.module import Harness
from trinity.ledger.records.episodes import Episode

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

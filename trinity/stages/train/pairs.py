"""A candidate against its parent, on the episodes that it touches. All the others are the same, and add no noise."""

from collections.abc import Collection, Sequence
from statistics import fmean

from trinity.stages.train.archive import Archive, EpisodeScore, Slot, TrainingCandidate
from trinity.stages.train.ranking import Estimate

#: A change is narrow if it touches less than this share of the episodes.
_NARROW = 0.7


class TouchedPairs:
    def __init__(self, archive: Archive, candidate: TrainingCandidate, tasks: Collection[str]) -> None:
        """Only `tasks` count, and of their worlds only those that the change was made for."""
        assert candidate.parent is not None
        own, parents = archive.results[candidate], archive.results[candidate.parent]
        #: The cases that were read to write a change in which the two differ. They would flatter that change.
        self.read = {case for each in candidate.changes ^ candidate.parent.changes for case in archive.read_for(each)}
        places = [None, *archive.worlds_among(self.read)]
        checked = {
            slot: is_touched
            for slot, is_touched in archive.touches[candidate].items()
            if slot.task in tasks and parents[slot].world in places and parents[slot].score is not None
        }
        fair = {slot: is_touched for slot, is_touched in checked.items() if slot.case not in self.read}
        # Later trials are played mostly where something was touched, so only first trials tell how often that is.
        firsts = [is_touched for slot, is_touched in fair.items() if slot.trial == 1]
        self.checked, self.touched = len(firsts), sum(firsts)
        self.touches_any = any(checked.values())
        self.is_narrow = sum(checked.values()) < _NARROW * len(checked)
        self.slots: list[Slot] = [slot for slot, is_touched in fair.items() if is_touched]
        #: The parent's episode and the candidate's, where both have been played.
        self.played: list[tuple[EpisodeScore, EpisodeScore]] = [
            (parents[slot], own[slot]) for slot in self.slots if slot in own and own[slot].is_paired
        ]

    @property
    def share(self) -> float:
        """The share of the episodes that the change touches, never quite 0 or 1."""
        return (self.touched + 0.5) / (self.checked + 1)

    @property
    def lead(self) -> Estimate:
        """The candidate's lead over all episodes: its mean lead where it touches, times the share that it touches."""
        (mean, error), share = mean_lead(self.played), self.share
        error = (share**2 * error**2 + mean**2 * share * (1 - share) / (self.checked + 1)) ** 0.5
        return Estimate(mean * max(self.touched, 0.5) / max(self.checked, 1), error)


def mean_lead(pairs: Sequence[tuple[EpisodeScore, EpisodeScore]]) -> Estimate:
    """How much better the second of each pair did."""
    differences = [(new.score or 0) - (old.score or 0) for old, new in pairs]
    count, mean = len(differences), fmean(differences or [0])
    # One imagined pair that differs fully keeps a few equal pairs from looking certain.
    return Estimate(mean, ((sum((each - mean) ** 2 for each in differences) + 1) / (count + 1) / max(count, 1)) ** 0.5)

"""Estimating how good each candidate is, from all episodes of all candidates at once.

A candidate is a set of changes, and shares most of them with its relatives. The model is linear and Gaussian:

    score = level + case's difficulty + sum over changes of (worth + effect on this case) + noise

So an episode of a child also tests its parent's changes, and no two candidates need to have played the same cases.
Each task has its own level.

A change that touches few episodes would drown in that noise. It is measured against its parent on just those episodes,
and the measured difference enters the same model. So is a change that was made for a world.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from typing import Literal, NamedTuple

import numpy as np

#: The prior of a level, and the spread of a bias, good or bad, that all new changes share. All are shares of success.
_LEVEL, _LEVEL_SPREAD, _BIAS_SPREAD = 0.5, 1.0, 0.02
#: The spreads that a new change's worth may have. The one that explains the results best is used.
_SPREADS = (0.06, 0.12, 0.3)
#: A change whose results stand out by more than this many standard errors gets a spread of its own. Otherwise a large
#: gain would be shrunk, and the rest of it credited to whatever changes came next.
_OUTLYING, _WIDENING = 2.3, 4
#: The spread of what a merge or a removal does beyond the sum of its changes.
_INTERACTION_SPREAD = 0.02
#: The prior of the noise: the mean squared difference on one case between candidates this many changes apart, and
#: the number of pairs that each figure counts for.
_PRIOR_SQUARES, _PRIOR_PAIRS = {0: 0.2, 1: 0.22, 4: 0.28}, 4
#: Candidates that are further apart count as this far. Each result is paired with at most this many earlier ones.
_FARTHEST, _PAIRS_A_RESULT = 6, 8
_CASE_VARIANCE, _LEAST_NOISE, _LEAST_EFFECT = 0.12, 0.01, 0.005
#: A change that wins many cases makes results differ too, and would otherwise be taken for one that reshuffles them.
_MOST_EFFECT = 0.4
#: The noise is fitted again whenever the number of results has grown by this factor.
_REFIT_GROWTH = 1.3
#: Estimates are rounded, so that no decision depends on the machine's floating point.
_DIGITS = 6


class Estimate(NamedTuple):
    mean: float
    error: float

    @property
    def z(self) -> float:
        return self.mean / self.error if self.error else 0


class Ranking:
    """A change has the number of the candidate that made it. Candidate 0 is the bare agent, and has no change."""

    def __init__(self, tasks: Sequence[str]) -> None:
        self._tasks = [*tasks]
        #: The model's unknowns are the tasks' levels and the changes' worths. Each has a column.
        self._columns: dict[str | int, int] = {}
        self._kinds: list[str] = []
        self._expected: list[float] = []
        #: For each task and column, whether that change affects the task.
        self._reach = np.zeros((len(tasks), 0))
        #: By candidate, the columns of its changes.
        self._changes: dict[int, list[int]] = {0: []}
        #: By task and case, each candidate that played it with its score.
        self._results: dict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
        #: By candidate: its parent, and its measured lead over that on the tasks where they differ.
        self._differences: dict[int, tuple[int, Estimate]] = {}
        self._noise, self._effect, self._spread = 0.1, 0.02, _SPREADS[0]
        self._count = self._count_at_fit = 0
        #: What the results say, in information form, and the posterior's mean and covariance once they are solved for.
        self._precision, self._evidence = np.zeros((0, 0)), np.zeros(0)
        self._posterior: tuple[np.ndarray, np.ndarray] | None = None
        for task in tasks:
            self._add_column(task, "level")

    def add(self, number: int, changes: Set[int], reach: Collection[str], *, is_new: bool, expected: float = 0) -> None:
        """Add a candidate. `changes` includes its own, which affects only the tasks in `reach`."""
        self._add_column(number, "new" if is_new else "recombined", reach, expected)
        self._changes[number] = [self._columns[change] for change in sorted(changes)]

    def observe_difference(self, number: int, parent: int, lead: Estimate) -> None:
        """Take all that paired episodes say of a candidate's lead over its parent, in place of any earlier."""
        self._differences[number], self._posterior = (parent, lead), None

    def observe(self, number: int, task: str, case: str, score: float) -> None:
        results = self._results[task, case]
        results.append((number, float(score)))
        self._absorb(task, results, first=len(results) - 1)
        self._count, self._posterior = self._count + 1, None

    def gains(self, numbers: Sequence[int]) -> list[float]:
        """Each candidate's estimated gain over the bare agent, as a mean over the tasks."""
        worths = self._solved()[0] * self._reach.mean(axis=0)
        return [round(float(worths[self._changes[number]].sum()), _DIGITS) for number in numbers]

    def lead(self, number: int, over: int) -> Estimate:
        return self._estimate(self._difference(number, over))

    def worth(self, *changes: int) -> Estimate:
        return self._estimate(np.isin(np.arange(len(self._columns)), [self._columns[each] for each in changes]))

    def differs_on(self, number: int, other: int) -> list[str]:
        """The tasks on which two candidates can act differently."""
        return [*itertools.compress(self._tasks, self._reach @ abs(self._difference(number, other)))]

    def _add_column(
        self,
        key: str | int,
        kind: Literal["level", "new", "recombined"],
        reach: Collection[str] = (),
        expected: float = _LEVEL,
    ) -> None:
        self._columns[key] = len(self._columns)
        self._kinds.append(kind)
        self._expected.append(expected)
        self._reach = np.column_stack([self._reach, [task in reach for task in self._tasks]])
        self._precision, self._evidence = np.pad(self._precision, (0, 1)), np.pad(self._evidence, (0, 1))
        self._posterior = None

    def _estimate(self, changes: np.ndarray) -> Estimate:
        """Estimate a weighted sum of changes, as a mean over the tasks."""
        (mean, covariance), weights = self._solved(), changes * self._reach.mean(axis=0)
        error = float(weights @ covariance @ weights) ** 0.5
        return Estimate(round(float(weights @ mean), _DIGITS), round(error, _DIGITS))

    def _holds(self, numbers: Sequence[int]) -> np.ndarray:
        """A row for each candidate, with a 1 for each change that it holds."""
        rows = np.zeros((len(numbers), len(self._columns)))
        for row, number in zip(rows, numbers, strict=True):
            row[self._changes[number]] = 1
        return rows

    def _difference(self, number: int, other: int) -> np.ndarray:
        own, others = self._holds([number, other])
        return np.asarray(own - others)

    def _active_changes(self, task: str, results: Sequence[tuple[int, float]]) -> np.ndarray:
        """A row for each result, with a 1 for each change that its candidate holds and that affects the task."""
        return np.asarray(self._holds([number for number, _ in results]) * self._reach[self._tasks.index(task)])

    def _absorb(self, task: str, results: Sequence[tuple[int, float]], first: int) -> None:
        """Add one case's results from `first` on, each for what it says beyond the results before it."""
        rows = self._active_changes(task, results)
        covariance = _CASE_VARIANCE + self._effect * rows @ rows.T + self._noise * np.eye(len(results))
        rows[:, self._columns[task]] = 1
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))[first:]
        whitened = whitening @ rows
        self._precision += whitened.T @ whitened
        self._evidence += whitened.T @ (whitening @ [score for _, score in results])

    def _solved(self) -> tuple[np.ndarray, np.ndarray]:
        if self._count > _REFIT_GROWTH * self._count_at_fit + 10:
            self._refit()
        if self._posterior is None:
            spreads = self._spreads(self._spread)
            mean, covariance, _ = self._solve(spreads)
            if ((wider := self._widened(spreads, mean, covariance)) > spreads).any():
                mean, covariance, _ = self._solve(wider)
            self._posterior = mean, covariance
        return self._posterior

    def _spreads(self, of_new: float) -> np.ndarray:
        """The prior spread of each unknown. A change that is expected to be worth something is as unsure as that."""
        kinds, expected = np.array(self._kinds), abs(np.array(self._expected))
        is_unforeseen = (kinds == "new") & (expected == 0)
        return np.select([kinds == "level", is_unforeseen], [_LEVEL_SPREAD, of_new], expected.clip(_INTERACTION_SPREAD))

    def _widened(self, spreads: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """Give each change the spread that its own results ask for, where that is wider."""
        precision = (1 / covariance.diagonal() - 1 / spreads**2).clip(1e-6)
        surprise = (mean - self._expected) / covariance.diagonal() / precision
        excess = np.where(precision > 1, surprise**2 - _OUTLYING**2 / precision, 0)
        return np.asarray(np.maximum(spreads, (_WIDENING * excess).clip(0, 1) ** 0.5).round(_DIGITS))

    def _information(self) -> tuple[np.ndarray, np.ndarray]:
        """What the results and the measured differences say together, in information form."""
        precision, evidence = self._precision.copy(), self._evidence.copy()
        for number, (parent, lead) in self._differences.items():
            difference = self._difference(number, parent)
            if len(tasks := self._reach[self._reach @ abs(difference) > 0]):
                row = difference * tasks.mean(axis=0) / lead.error
                precision += np.outer(row, row)
                evidence += row * lead.mean / lead.error
        return precision, evidence

    def _solve(self, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the posterior's mean and covariance, and the log likelihood of `spreads` up to a constant."""
        is_new, centre = np.array(self._kinds) == "new", np.array(self._expected)
        prior = np.linalg.inv(np.diag(spreads**2) + _BIAS_SPREAD**2 * np.outer(is_new, is_new))
        precision, evidence = self._information()
        covariance, pull = np.linalg.inv(prior + precision), prior @ centre + evidence
        mean = covariance @ pull
        fit = pull @ mean - centre @ prior @ centre + np.linalg.slogdet(prior @ covariance)[1]
        return mean, covariance, float(fit) / 2

    def _refit(self) -> None:
        """Learn the noise, and how much a change reshuffles cases, from how the results on one case differ."""
        distances: list[float] = [*_PRIOR_SQUARES] * _PRIOR_PAIRS
        squares = [*_PRIOR_SQUARES.values()] * _PRIOR_PAIRS
        for (task, _), results in self._results.items():
            rows, scores = self._active_changes(task, results), np.array([score for _, score in results])
            for gap in range(1, min(len(results), _PAIRS_A_RESULT + 1)):
                distances += [*abs(rows[gap:] - rows[:-gap]).sum(axis=1).clip(max=_FARTHEST)]
                squares += [*(scores[gap:] - scores[:-gap]) ** 2]
        slope, intercept = np.polyfit(distances, squares, 1).round(_DIGITS)
        self._noise, self._effect = max(intercept / 2, _LEAST_NOISE), min(max(slope, _LEAST_EFFECT), _MOST_EFFECT)
        self._precision[:], self._evidence[:] = 0, 0
        for (task, _), results in self._results.items():
            self._absorb(task, results, first=0)
        # A wider spread has to explain the results clearly better.
        fits = [round(self._solve(self._spreads(each))[2], 3) - 2 * place for place, each in enumerate(_SPREADS)]
        self._spread = _SPREADS[fits.index(max(fits))]
        self._count_at_fit, self._posterior = self._count, None

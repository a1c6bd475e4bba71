"""Estimating how good each candidate is, from all episodes of all candidates at once.

A candidate is a set of changes, and shares most of them with its relatives. The model is linear and Gaussian:

    score = task's level + case's difficulty + sum over changes of (worth + effect on this case) + noise

So an episode of a child also tests its parent's changes, and no two candidates need to have played the same cases.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from typing import NamedTuple

import numpy as np

#: Priors, as shares of success: proposals share an unknown bias, for good or ill.
_BIAS_SPREAD, _LEVEL, _LEVEL_SPREAD = 0.02, 0.5, 1.0
#: The spreads of a proposal's worth that are considered. The likeliest is used.
_SPREADS = (0.06, 0.12, 0.3)
#: The spread of what a merge or a removal does beyond the sum of its changes.
_INTERACTION = 0.02
#: Imagined evidence: the mean squared difference on one case between candidates this many changes apart.
_IMAGINED, _IMAGINED_WEIGHT, _FARTHEST = {0: 0.2, 1: 0.22, 4: 0.28}, 4, 6
_CASE_VARIANCE, _LEAST_NOISE, _LEAST_EFFECT = 0.12, 0.01, 0.005
_REFIT_GROWTH, _PAIRS_AN_EPISODE = 1.3, 8
#: Estimates are rounded, so that no decision depends on the machine's floating point.
_DIGITS = 6


class Estimate(NamedTuple):
    mean: float
    error: float

    @property
    def z(self) -> float:
        return self.mean / self.error if self.error else 0


class Ranking:
    """Candidates and their changes are numbered alike: a change by the candidate that made it. 0 is the bare agent."""

    def __init__(self, tasks: Sequence[str]) -> None:
        self._tasks = [*tasks]
        #: A column for each task's level, and then one for each change.
        self._columns: dict[int, int] = {}
        self._is_proposal: list[bool] = []
        self._reach = np.zeros((len(tasks), 0))
        self._changes: dict[int, list[int]] = {0: []}
        self._results: dict[tuple[int, str], list[tuple[int, float]]] = defaultdict(list)
        self._noise, self._effect, self._spread = 0.1, 0.02, _SPREADS[0]
        self._count = self._fitted_at = 0
        self._precision, self._evidence = np.zeros((len(tasks), len(tasks))), np.zeros(len(tasks))
        self._posterior: tuple[np.ndarray, np.ndarray] | None = None
        self._borrowed: Sequence[tuple[Ranking, float]] = ()

    def add(self, number: int, changes: Set[int], reach: Collection[str], *, is_proposal: bool) -> None:
        """Add a candidate. `changes` includes its own, which affects only the tasks in `reach`."""
        self._columns[number] = len(self._columns)
        self._is_proposal.append(is_proposal)
        self._reach = np.column_stack([self._reach, [task in reach for task in self._tasks]])
        self._changes[number] = [self._columns[change] for change in sorted(changes)]
        self._precision, self._evidence = np.pad(self._precision, (0, 1)), np.pad(self._evidence, (0, 1))
        self._posterior = None

    def observe(self, number: int, task: str, case: str, score: float) -> None:
        results = self._results[key := (self._tasks.index(task), case)]
        results.append((number, float(score)))
        self._absorb(key[0], results, first=len(results) - 1)
        self._count, self._posterior = self._count + 1, None

    def borrow(self, others: Sequence[tuple["Ranking", float]]) -> None:
        """Count what rankings of the same candidates on other cases know of each change, each with its weight."""
        self._borrowed, self._posterior = others, None

    def own_worths(self) -> list[Estimate]:
        """The worth of each proposal by this ranking's episodes alone, with a prior that lets a large one show."""
        self._refit_if_grown()
        (mean, covariance, _), tasks = self._solve(max(self._spread, _SPREADS[1])), len(self._tasks)
        worths = map(Estimate, mean[tasks:].round(_DIGITS), (covariance.diagonal()[tasks:] ** 0.5).round(_DIGITS))
        return [*itertools.compress(worths, self._is_proposal)]

    def gains(self, numbers: Sequence[int]) -> list[float]:
        """Each candidate's estimated gain over the bare agent, as a mean over the tasks."""
        worth = self._solved()[0][len(self._tasks) :] * self._reach.mean(axis=0)
        return [round(float(worth[self._changes[number]].sum()), _DIGITS) for number in numbers]

    def lead(self, number: int, over: int) -> Estimate:
        return self._estimate(self._members([number])[0] - self._members([over])[0])

    def worth(self, change: int) -> Estimate:
        return self._estimate(np.arange(len(self._columns)) == self._columns[change])

    def level(self, number: int, task: str) -> float:
        """The candidate's estimated mean score on one task."""
        [row] = self._rows(self._tasks.index(task), [number])
        return round(float(np.clip(row @ self._solved()[0], 0, 1)), _DIGITS)

    def differs_on(self, number: int, other: int) -> list[str]:
        """The tasks on which two candidates can act differently."""
        differing = self._reach @ abs(self._members([number])[0] - self._members([other])[0])
        return [*itertools.compress(self._tasks, differing)]

    def _estimate(self, changes: np.ndarray) -> Estimate:
        (mean, covariance), weights = self._solved(), np.pad(changes * self._reach.mean(axis=0), (len(self._tasks), 0))
        return Estimate(
            round(float(weights @ mean), _DIGITS), round(float(weights @ covariance @ weights) ** 0.5, _DIGITS)
        )

    def _members(self, numbers: Sequence[int]) -> np.ndarray:
        members = np.zeros((len(numbers), len(self._columns)))
        for row, number in zip(members, numbers, strict=True):
            row[self._changes[number]] = 1
        return members

    def _rows(self, task: int, numbers: Sequence[int]) -> np.ndarray:
        levels = np.zeros((len(numbers), len(self._tasks)))
        levels[:, task] = 1
        return np.hstack([levels, self._members(numbers) * self._reach[task]])

    def _absorb(self, task: int, results: Sequence[tuple[int, float]], first: int) -> None:
        """Add one case's results from `first` on, each for what it says beyond the results before it."""
        rows = self._rows(task, [number for number, _ in results])
        changes = rows[:, len(self._tasks) :]
        covariance = _CASE_VARIANCE + self._effect * changes @ changes.T + self._noise * np.eye(len(results))
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))[first:]
        whitened = whitening @ rows
        self._precision += whitened.T @ whitened
        self._evidence += whitened.T @ (whitening @ [score for _, score in results])

    def _solved(self) -> tuple[np.ndarray, np.ndarray]:
        self._refit_if_grown()
        self._posterior = self._posterior or self._solve(self._spread, self._borrowed)[:2]
        return self._posterior

    def _refit_if_grown(self) -> None:
        if self._count > _REFIT_GROWTH * self._fitted_at + 10:
            self._refit()

    def _of_changes(self) -> tuple[np.ndarray, np.ndarray]:
        """The precision and the evidence on the changes' worths, whatever the tasks' levels are."""
        tasks = len(self._tasks)
        levels = self._precision[:tasks, :tasks] + np.eye(tasks) / _LEVEL_SPREAD**2
        through = self._precision[tasks:, :tasks] @ np.linalg.inv(levels)
        precision = self._precision[tasks:, tasks:] - through @ self._precision[:tasks, tasks:]
        return precision, self._evidence[tasks:] - through @ (self._evidence[:tasks] + _LEVEL / _LEVEL_SPREAD**2)

    def _solve(
        self, spread: float, borrowed: Sequence[tuple["Ranking", float]] = ()
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the posterior's mean and covariance, and the log likelihood of `spread` up to a constant."""
        tasks, proposed = len(self._tasks), np.array([*[False] * len(self._tasks), *self._is_proposal])
        spreads, centre = np.where(proposed, spread, _INTERACTION), np.zeros(len(proposed))
        spreads[:tasks], centre[:tasks] = _LEVEL_SPREAD, _LEVEL
        prior = np.linalg.inv(np.diag(spreads**2) + _BIAS_SPREAD**2 * np.outer(proposed, proposed))
        precision, pull = prior + self._precision, prior @ centre + self._evidence
        for other, weight in borrowed:
            theirs, evidence = other._of_changes()
            precision[tasks:, tasks:] += weight * theirs
            pull[tasks:] += weight * evidence
        covariance = np.linalg.inv(precision)
        mean = covariance @ pull
        fit = pull @ mean - centre @ prior @ centre + np.linalg.slogdet(prior @ covariance)[1]
        return mean, covariance, float(fit) / 2

    def _refit(self) -> None:
        """Learn the noise, and how much a change reshuffles cases, from how results on one case differ."""
        distances: list[float] = [*_IMAGINED] * _IMAGINED_WEIGHT
        squares = [*_IMAGINED.values()] * _IMAGINED_WEIGHT
        for (task, _), results in self._results.items():
            rows, scores = self._rows(task, [number for number, _ in results]), np.array([each for _, each in results])
            for gap in range(1, min(len(results), _PAIRS_AN_EPISODE + 1)):
                distances += [*abs(rows[gap:] - rows[:-gap]).sum(axis=1).clip(max=_FARTHEST)]
                squares += [*(scores[gap:] - scores[:-gap]) ** 2]
        slope, intercept = np.polyfit(distances, squares, 1).round(_DIGITS)
        self._noise, self._effect = max(intercept / 2, _LEAST_NOISE), max(slope, _LEAST_EFFECT)
        self._precision[:], self._evidence[:] = 0, 0
        for (task, _), results in self._results.items():
            self._absorb(task, results, first=0)
        # A wider spread has to explain the results clearly better.
        self._spread = max(_SPREADS, key=lambda each: round(self._solve(each)[2], 3) - 2 * _SPREADS.index(each))
        self._fitted_at, self._posterior = self._count, None

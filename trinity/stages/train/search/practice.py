"""The practice episodes of one node: finding fresh losses for its author, and solved cases for its modules."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.core.errors import blaming_task
from trinity.core.grouping import interleave
from trinity.harness.examples import ExampleBank, SolvedCase
from trinity.ledger.records.discovery import Pools
from trinity.ledger.records.episodes import Episode
from trinity.runtime.context import Context
from trinity.runtime.player import EpisodeSpec
from trinity.stages.train.archive import Archive, TrainingCandidate
from trinity.stages.train.search.racing import Track

_FRESH_BATCH, _MOST_FRESH, _LOSSES_SHOWN, _WINS_SHOWN = 2, 12, 4, 2
_SOLVED_CHARS = 4000


@dataclass
class Practice:
    archive: Archive
    #: The practice cases of the node's tasks, interleaved.
    cases: Sequence[EpisodeSpec]
    #: How often each case has been put before an author.
    shown: Counter[str] = field(default_factory=Counter)

    def episodes(self) -> list[tuple[TrainingCandidate, Episode]]:
        tasks = {spec.task.id for spec in self.cases}
        return [
            (candidate, episode)
            for candidate, episode in self.archive.readable
            if episode.task in tasks and episode.pool == "practice"
        ]

    async def fresh(self, track: Track, leader: TrainingCandidate, reserve: int) -> list[Episode]:
        """Play until the leader has a loss that no author has read. Return a few losses, and then some wins."""
        for attempt in range(_MOST_FRESH // _FRESH_BATCH):
            latest = self._latest(leader)
            is_new = any(each.value < 1 and not self.shown[each.case.id] for each in latest.values())
            unplayed = [spec for spec in self.cases if (spec.task.id, spec.case.id) not in latest]
            if (is_new and attempt) or not unplayed or track.left <= reserve:
                break
            batch = sorted(unplayed, key=lambda spec: self.shown[spec.case.id])[:_FRESH_BATCH]
            episodes = await track.play([(leader, spec) for spec in batch])
            if any(each.value < 1 for each in episodes):
                break
        return self._least_shown(self._latest(leader).values())

    def is_mastered_by(self, leader: TrainingCandidate) -> bool:
        latest = self._latest(leader)
        return len(latest) == len(self.cases) and all(each.value >= 1 for each in latest.values())

    def earlier_losses(self) -> list[Episode]:
        """For a leader that wins all practice cases: losses of other candidates, whose like may remain elsewhere."""
        return self._least_shown({each.case.id: each for _, each in self.episodes() if each.value < 1}.values())

    def _least_shown(self, episodes: Iterable[Episode]) -> list[Episode]:
        newest = [*episodes][::-1]
        newest.sort(key=lambda each: self.shown[each.case.id])
        losses = [each for each in newest if each.value < 1][:_LOSSES_SHOWN]
        self.shown.update(each.case.id for each in losses)
        return losses and losses + [each for each in newest if each.value >= 1][:_WINS_SHOWN]

    def _latest(self, leader: TrainingCandidate) -> dict[tuple[str, str], Episode]:
        return {(each.task, each.case.id): each for candidate, each in self.episodes() if candidate is leader}

    def bank(self, references: Mapping[str, Sequence[SolvedCase]]) -> ExampleBank:
        """The cases that have a reference answer, and those that any candidate has won."""
        tasks = dict.fromkeys(spec.task.id for spec in self.cases)
        solved = {each.case: each for task in tasks for each in references[task]}
        for _, episode in self.episodes():
            if episode.won and episode.steps and episode.case.id not in solved:
                *before, last = (step.decision.action for step in episode.steps)
                text = episode.steps[0].observation.text[:_SOLVED_CHARS]
                solved[episode.case.id] = SolvedCase(case=episode.case.id, text=text, answer=last, before=tuple(before))
        return ExampleBank(cases=tuple(solved.values()))


def specs_of(
    tasks: Sequence[Task], pools: Mapping[str, Pools], pool: Literal["practice", "gate"], most: int | None = None
) -> list[EpisodeSpec]:
    """Up to `most` cases of each task, interleaved."""
    return interleave(
        *([EpisodeSpec(task, pool, case) for case in getattr(pools[task.id], pool)[:most]] for task in tasks)
    )


async def reference_answers(context: Context, task: Task, pools: Pools) -> list[SolvedCase]:
    """Return the task's practice cases with their answers, if its driver gives any. Raises BadInput."""
    environment, solved = context.environments.of(task), []
    with blaming_task(task.id):
        answers = await together(environment.reference_answer(case.instance) for case in pools.practice)
        for case, answer in zip(pools.practice, answers, strict=True):
            if answer is not None:
                async with environment.session(task.options, case.instance) as session:
                    solved.append(
                        SolvedCase(case=case.id, text=session.observation.text[:_SOLVED_CHARS], answer=answer)
                    )
    return solved

"""Plays a team's episodes in training. Each distinct request to a member is paid for once, whoever leads."""

import asyncio
import itertools
from collections.abc import Awaitable, Iterable, Mapping
from weakref import WeakValueDictionary

from trinity.adapters.playable import Case
from trinity.config.model import ModelConfig
from trinity.config.prices import bill
from trinity.config.task import Task
from trinity.config.team import Roster
from trinity.core.concurrency import together
from trinity.core.data import Record, digest
from trinity.core.model import Address, Reply, Request
from trinity.core.text import clip
from trinity.harness.module import Harness
from trinity.harness.teams.conductor import QUESTION_CHARS
from trinity.harness.teams.crew import Leader
from trinity.ledger.records.episodes import Episode, Pool
from trinity.ledger.records.results import TeamOutcome
from trinity.models.pool import identity_of
from trinity.models.providers import Adapter
from trinity.runtime.context import Context, Teamwork
from trinity.runtime.player import EpisodeSpec

TaskCase = tuple[Task, Case]


class Played(Record):
    outcome: TeamOutcome
    #: The episode's first observation.
    opening: str
    #: Who did what, for each time that the team was asked.
    answers: tuple[Teamwork, ...]


class TeamEpisodes:
    def __init__(self, context: Context, known: Mapping[str, Reply]) -> None:
        """`known` holds the members' replies from an earlier stage, by the hash of their request."""
        self.context, self.replies = context, dict(known)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def play_all(self, label: str, roster: Roster, leader: Leader, cases: Iterable[TaskCase]) -> list[Played]:
        return await together(self.play(label, roster, leader, task_case) for task_case in cases)

    async def play(
        self,
        label: str,
        roster: Roster,
        leader: Leader,
        task_case: TaskCase,
        pool: Pool = "practice",
        adapters: Mapping[str, Adapter] | None = None,
    ) -> Played:
        """Play one case with the team. `label` distinguishes the episode from others on the same case."""
        context, project, (task, case) = self.context, self.context.project, task_case

        def member(request: Request) -> Awaitable[Reply]:
            name = request.model
            return self._cached(name, roster.models[name], (adapters or {}).get(name), request)

        def call(request: Request) -> Awaitable[Reply]:
            if request.role == "actor":
                return context.models.team(roster, leader, member)(request)
            if project.team_for(request.role):
                return context.models.complete(request)
            return self._cached(project.model_name(request.role), project.model_for(request.role), None, request)

        episode = await context.player.play(
            context.address.at(lead=label), Harness(), EpisodeSpec(task, pool, case, team=call)
        )
        answers = self._answers(episode)
        opening = clip(episode.steps[0].observation.text, QUESTION_CHARS) if episode.steps else ""
        return Played(outcome=_outcome(episode, answers, roster), opening=opening, answers=answers)

    async def _cached(self, name: str, config: ModelConfig, adapter: Adapter | None, request: Request) -> Reply:
        asked = request.model_dump(mode="json", exclude={"address", "model", "role"})
        key = digest([identity_of(config, adapter), asked])[:24]
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self.replies:
                request = request.at(self.context.address.at(request=key), request.role)
                self.replies[key] = await self.context.models.member(name, config, adapter)(request)
        return self.replies[key]

    def _answers(self, episode: Episode) -> tuple[Teamwork, ...]:
        """Read the team's work from the journal, which also has it for an episode that a resume does not play."""
        find, scope = self.context.journal.find, Address(episode.address)
        found = [
            recorded
            for step in range(1, len(episode.steps) + 1)
            for recorded in itertools.takewhile(
                bool, (find("teamwork", scope.at(step=step, role="actor", ask=ask)) for ask in itertools.count(1))
            )
        ]
        return tuple(Teamwork(contributions=each["contributions"], trace=each["trace"]) for each in found)


def _outcome(episode: Episode, answers: tuple[Teamwork, ...], roster: Roster) -> TeamOutcome:
    turns = [turn for answer in answers for turn in answer.contributions]
    bills = [usage and bill(roster.models[turn.model], usage) for turn in turns for usage in turn.usage]
    known = [usd for usd in bills if usd is not None]
    return TeamOutcome(
        task=episode.task,
        case=episode.case.id,
        won=episode.won if episode.scored else None,
        usd=sum(known) if len(known) == len(bills) else None,
        calls=len(bills),
        turns=tuple((turn.member, turn.part) for turn in turns),
        malformed=any("malformed" in answer.trace for answer in answers),
    )

"""Episodes of a team in training. Calls are addressed by their content, so each distinct one is paid for once."""

import asyncio
import itertools
from collections.abc import Iterable, Mapping
from weakref import WeakValueDictionary

from trinity.config.prices import bill
from trinity.config.team import Roster
from trinity.core.concurrency import together
from trinity.core.data import Record, digest
from trinity.core.model import Reply, Request, Role
from trinity.core.text import clip
from trinity.harness.module import Harness
from trinity.harness.teams.conductor import QUESTION_CHARS
from trinity.harness.teams.crew import Leader
from trinity.ledger.journal import Address
from trinity.ledger.records.episodes import Episode, Pool
from trinity.ledger.records.results import Outcome
from trinity.models.providers import Adapter, Callee
from trinity.runtime.context import Context
from trinity.runtime.player import EpisodeSpec
from trinity.runtime.roles import Teamwork
from trinity.stages.team.pool import TaskCase


class Played(Record):
    outcome: Outcome
    opening: str
    #: One for each time that the team was asked.
    answers: tuple[Teamwork, ...]


class TeamEpisodes:
    def __init__(self, context: Context, known: Mapping[str, Reply]) -> None:
        """`known` are the replies of an earlier stage."""
        self.context, self.replies = context, dict(known)
        self._asking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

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
        context, (task, case) = self.context, task_case

        async def send(_: Mapping[str, object], model: str, request: Request) -> Reply:
            return await self._cached(
                Callee(model, roster.models[model], (adapters or {}).get(model)), "actor", request
            )

        async def call(address: Address, role: Role, request: Request) -> Reply:
            if role == "actor":
                return await context.roles.lead(address, roster, leader, request, send)
            if context.project.team_for(role):
                return await context.roles.call(address, role, request)
            return await self._cached(
                Callee(context.project.model_name(role), context.project.model_for(role)), role, request
            )

        episode = await context.player.play(
            context.address.at(lead=label), Harness(), EpisodeSpec(task, pool, case, team=call)
        )
        answers = self._answers(episode)
        opening = clip(episode.steps[0].observation.text, QUESTION_CHARS) if episode.steps else ""
        return Played(outcome=_outcome(episode, answers, roster), opening=opening, answers=answers)

    async def _cached(self, callee: Callee, role: Role, request: Request) -> Reply:
        key = digest([callee.identity(), request.model_dump(mode="json", exclude={"address"})])[:24]
        async with self._asking.setdefault(key, asyncio.Lock()):
            if key not in self.replies:
                address = self.context.address.at(request=key)
                self.replies[key] = await self.context.roles.ask_member(callee, address, role, request)
        return self.replies[key]

    def _answers(self, episode: Episode) -> tuple[Teamwork, ...]:
        find, scope = self.context.journal.find, Address(episode.address)
        found = [
            recorded
            for step in range(1, len(episode.steps) + 1)
            for recorded in itertools.takewhile(
                bool, (find("teamwork", scope.at(step=step, role="actor", ask=ask)) for ask in itertools.count(1))
            )
        ]
        return tuple(Teamwork(contributions=each["contributions"], trace=each["trace"]) for each in found)


def _outcome(episode: Episode, answers: tuple[Teamwork, ...], roster: Roster) -> Outcome:
    turns = [turn for answer in answers for turn in answer.contributions]
    bills = [usage and bill(roster.models[turn.model], usage) for turn in turns for usage in turn.usage]
    known = [usd for usd in bills if usd is not None]
    return Outcome(
        task=episode.task,
        case=episode.case.id,
        won=episode.won if episode.scored else None,
        usd=sum(known) if len(known) == len(bills) else None,
        calls=len(bills),
        turns=tuple((turn.member, turn.part) for turn in turns),
        malformed=any("malformed" in answer.trace for answer in answers),
    )

"""The pool of models that a stage calls: the project's models and teams, each behind the journal and the cap."""

from functools import partial
from typing import get_args

from trinity.config.model import ModelConfig
from trinity.config.team import Roster
from trinity.core.data import JsonObject, Record
from trinity.core.model import Address, Complete, Reply, Request, Role
from trinity.harness.teams.coordinator import Decide, Move, MoveOptions
from trinity.harness.teams.crew import Contribution, Crew, Leader, Team
from trinity.harness.teams.saved import OpenTeam
from trinity.models.pool import ModelPool
from trinity.models.providers import Adapter
from trinity.runtime.calls import Calls, Journaled, with_lasting_failures
from trinity.runtime.host import Host


class Teamwork(Record):
    """Who did what for one answer."""

    contributions: tuple[Contribution, ...]
    trace: JsonObject


class StageModels:
    def __init__(self, host: Host, calls: Calls) -> None:
        self._host, self._calls, project = host, calls, host.project
        models = {
            name: self._saved_team(name) if name in project.given.teams else self._journaled(name, config)
            for name, config in project.models.items()
        }
        #: Raises TechnicalFailure if only this request fails, and TrinityError if the run must stop.
        self.complete = ModelPool(models, {role: project.model_name(role) for role in get_args(Role)}).complete

    def member(self, name: str, config: ModelConfig, adapter: Adapter | None = None) -> Complete:
        """A model that works in a team. The team goes on if it fails, so a resume has to see the same failure."""
        return with_lasting_failures(self._calls.journal, self._journaled(name, config, adapter))

    def team(self, roster: Roster, leader: Leader, members: Complete) -> Complete:
        """A team whose work on each answer is recorded."""
        # Members' modules run on this machine. On a cluster they could deadlock with the worker that awaits them.
        return Team(roster, leader, members, self._host.sandbox, self._record).complete

    def _journaled(self, name: str, config: ModelConfig, adapter: Adapter | None = None) -> Complete:
        return Journaled(self._host.providers.named(name, config, adapter), self._calls).complete

    def _saved_team(self, name: str) -> Complete:
        host, project = self._host, self._host.project
        folder = host.environments.folder / str(project.models[name].folder)
        team = OpenTeam(project.given.teams[name], folder, host.readers)
        members = {
            model: self.member(project.name_in_team(name, model), config, team.adapter_of(model))
            for model, config in team.saved.roster.models.items()
        }

        async def lead(crew: Crew) -> Reply:
            return await team.leader(partial(self._with_recorded_moves, crew.request))(crew)

        return self.team(team.saved.roster, lead, ModelPool(members).complete)

    async def _record(self, crew: Crew) -> None:
        done = Teamwork(contributions=tuple(crew.contributions), trace=crew.trace)
        await self._calls.journal.record("teamwork", crew.request.address, done.as_json())

    def _with_recorded_moves(self, request: Request, decide: Decide) -> Decide:
        async def recorded(transcript: str, options: MoveOptions, turn: int) -> Move:
            address = Address(request.address).at(turn=turn)
            return await self._calls.journal.once("move", address, Move, partial(decide, transcript, options, turn))

        return recorded

"""Sending a role's calls to its model, or to its team, whose members' calls are recorded one by one."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from trinity.config.project import Project
from trinity.config.team import Roster
from trinity.core.data import JsonObject, Record
from trinity.core.errors import Rejected
from trinity.core.model import Reply, Request, Role
from trinity.harness.teams.coordinator import Decide, Move, MoveOptions, Readers
from trinity.harness.teams.crew import Contribution, Crew, Leader, Send, answer
from trinity.harness.teams.saved import OpenTeam
from trinity.ledger.journal import Address, Journal
from trinity.models.providers import Callee
from trinity.runtime.calls import Calls, failing_again
from trinity.sandbox.cells import Sandbox


class Teamwork(Record):
    """Who did what for one answer."""

    contributions: tuple[Contribution, ...]
    trace: JsonObject


class Roles:
    def __init__(
        self, project: Project, folder: Path, journal: Journal, calls: Calls, sandbox: Sandbox, readers: Readers
    ) -> None:
        self._project, self._journal, self._calls, self._sandbox = project, journal, calls, sandbox
        self._teams = {
            name: OpenTeam(saved, folder / str(project.models[name].folder), readers)
            for name, saved in project.given.teams.items()
        }

    async def call(self, address: Address, role: Role, request: Request) -> Reply:
        """Call the role. Raises TechnicalFailure if only this request fails, and TrinityError if the run must stop."""
        name = self._project.model_name(role)
        if (team := self._teams.get(name)) is None:
            return await self._calls.call(Callee(name, self._project.models[name]), address, role, request)

        async def send(scopes: Mapping[str, object], model: str, asked: Request) -> Reply:
            callee = team.callee(model, self._project.name_in_team(role, model))
            return await self.ask_member(callee, address.at(**scopes), role, asked)

        leader = team.leader(partial(self._recording, address))
        return await self.lead(address, team.saved.roster, leader, request, send)

    async def lead(self, address: Address, roster: Roster, leader: Leader, request: Request, send: Send) -> Reply:
        crew = Crew(roster, request, send, self._sandbox)
        try:
            reply = await answer(crew, leader)
        except Rejected:
            await self._record(address, crew)
            raise
        await self._record(address, crew)
        return reply

    async def ask_member(self, callee: Callee, address: Address, role: Role, request: Request) -> Reply:
        """Call one member of a team. A TechnicalFailure is recorded, and raised again on every resume."""
        return await failing_again(self._journal, address, partial(self._calls.call, callee, address, role, request))

    async def _record(self, address: Address, crew: Crew) -> None:
        done = Teamwork(contributions=tuple(crew.contributions), trace=crew.trace)
        await self._journal.record("teamwork", address, done.as_json())

    def _recording(self, address: Address, decide: Decide) -> Decide:
        async def recorded(transcript: str, options: MoveOptions, turn: int) -> Move:
            return await self._journal.once(
                "move", address.at(turn=turn), Move, lambda: decide(transcript, options, turn)
            )

        return recorded

"""Clients for the model or team that the user's own program names, outside any run."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from trinity.config.loading import model_from_variables
from trinity.config.model import ModelConfig
from trinity.config.tables import Limits
from trinity.config.team import SavedTeam, read_team
from trinity.core.errors import BadInput, TechnicalFailure, TrinityError
from trinity.core.model import Model, ProviderError, Reply, Request
from trinity.core.text import explain
from trinity.harness.agent import ActorTraits
from trinity.harness.teams.coordinator import Readers
from trinity.harness.teams.crew import Crew, answer
from trinity.harness.teams.saved import OpenTeam
from trinity.models.client import ModelClient, send_at
from trinity.models.command import Function, FunctionModel
from trinity.models.providers import open_model
from trinity.models.thinking import ThinkingRoom
from trinity.sandbox.cells import LocalSandbox

ModelChoice = str | Mapping[str, Any] | Function | None
_MOST_AT_ONCE = 1024


class DirectClient:
    """One model, through the same client as in a run, with no ledger and no cap."""

    def __init__(self, model: Model, config: ModelConfig | None = None) -> None:
        self.model, self._client = model, ModelClient(config.retries if config else 0, _MOST_AT_ONCE)
        self.traits, self._room = ActorTraits.of(config) if config else ActorTraits(), ThinkingRoom(config)

    async def attempt(self, request: Request, start: float = 0) -> Reply:
        """Make one attempt, and another only if thinking crowded out the answer. Raises ProviderError."""
        while True:
            try:
                return await self._room.attempt(
                    partial(send_at, self.model, start=start), request, self._room.widened(request)
                )
            except ProviderError as error:
                if error.kind != "starved":
                    raise

    async def ask(self, request: Request, address: str) -> Reply:
        try:
            return await self._client.complete(partial(self.attempt, request.model_copy(update={"address": address})))
        except ProviderError as error:
            raise TrinityError(f"The model does not answer: {error}") from None

    async def close(self) -> None:
        await self.model.close()


class TeamClient:
    """A saved team. A member whose service is down is skipped, since nothing is being measured."""

    traits = ActorTraits(is_team=True)

    def __init__(self, saved: SavedTeam, folder: Path, home: Path = Path()) -> None:
        """Paths in the members' tables start from `home`."""
        self._readers, self._sandbox = Readers(), LocalSandbox(Limits().module_seconds)
        self._team = OpenTeam(saved, folder, self._readers)
        self._members = {
            name: DirectClient(open_model(config, home, adapter=self._team.callee(name, name).adapter), config)
            for name, config in saved.roster.models.items()
        }

    async def ask(self, request: Request, address: str) -> Reply:
        return (await self.work(request, address))[0]

    async def work(self, request: Request, address: str) -> tuple[Reply, Crew]:
        async def send(scopes: Mapping[str, object], model: str, asked: Request) -> Reply:
            try:
                return await self._members[model].ask(asked, address + "".join(f"/{k}={v}" for k, v in scopes.items()))
            except TrinityError as error:
                raise TechnicalFailure(str(error)) from None

        crew = Crew(self._team.saved.roster, request, send, self._sandbox)
        try:
            return await answer(crew, self._team.leader()), crew
        except TechnicalFailure as failure:
            raise TrinityError(f"No answer: {failure}") from None

    async def close(self) -> None:
        for close in [self._readers.close, self._sandbox.close, *(member.close for member in self._members.values())]:
            await close()


Client = DirectClient | TeamClient


def open_client(choice: ModelChoice) -> Client:
    if callable(choice):
        return DirectClient(FunctionModel(choice))
    if (config := config_of(choice)).provider == "team":
        return TeamClient(read_team(folder := Path(str(config.folder))), folder)
    return DirectClient(open_model(config), config)


def config_of(choice: str | Mapping[str, Any] | None) -> ModelConfig:
    if not isinstance(choice, str | Mapping | None):
        raise BadInput(
            f"A model is a name, a dict like a [models] table, or a function: not a {type(choice).__name__}."
        )
    try:
        return ModelConfig(**choice) if isinstance(choice, Mapping) else model_from_variables(choice)
    except ValueError as error:
        raise BadInput(f"The model's table is not valid: {explain(error)}.") from None

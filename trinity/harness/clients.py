"""The models that the user's own program names. They have the same wrappers as in a run, but no journal and no cap."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from trinity.config.loading import model_from_variables
from trinity.config.model import ModelConfig
from trinity.config.tables import Limits
from trinity.config.team import SavedTeam, read_team
from trinity.core.errors import BadInput, TechnicalFailure, TrinityError
from trinity.core.model import Complete, ProviderError, Reply, Request
from trinity.core.text import explain
from trinity.harness.agent import ActorTraits
from trinity.harness.teams import OpenTeam
from trinity.harness.teams.coordinator import Readers
from trinity.harness.teams.crew import Crew, Team
from trinity.models.command import Function, FunctionModel
from trinity.models.pool import ModelPool, NamedModel, Providers, Retrying
from trinity.models.providers import Adapter
from trinity.sandbox.cells import LocalSandbox

ModelChoice = str | Mapping[str, Any] | Function | None


class UserModels:
    """A pool to which models and teams are added by name. A request that names none goes to "actor"."""

    def __init__(self, home: Path = Path()) -> None:
        """Paths in the models' tables start from `home`."""
        self.sandbox, self._readers = LocalSandbox(Limits().module_seconds), Readers()
        self._providers = Providers(home, say=logging.getLogger("trinity").warning)
        self._models: dict[str, Complete] = {}
        self._pool = ModelPool(self._models, {"actor": "actor"})
        self.traits: dict[str, ActorTraits] = {}
        #: Those that are not teams.
        self.single: dict[str, NamedModel] = {}

    def add(self, name: str, choice: ModelChoice) -> None:
        """Raises BadInput for a model that cannot be used."""
        if callable(choice):
            self._providers.opened[name] = FunctionModel(choice)
            config, self.traits[name] = ModelConfig(provider="function", model="function", retries=0), ActorTraits()
        elif (config := config_of(choice)).provider == "team":
            self.add_team(name, read_team(folder := Path(str(config.folder))), folder)
            return
        else:
            self.traits[name] = ActorTraits.of(config)
        self.single[name], self._models[name] = self._providers.named(name, config), self._open(name, config)

    def add_team(
        self, name: str, saved: SavedTeam, folder: Path, report: Callable[[Crew], Awaitable[None]] | None = None
    ) -> None:
        """A member whose service is down is skipped, since nothing is being measured."""
        team = OpenTeam(saved, folder, self._readers)
        members = {
            model: self._open(f"{name}.{model}", config, team.adapter_of(model))
            for model, config in saved.roster.models.items()
        }
        self._models[name] = Team(
            saved.roster, team.leader(), ModelPool(members).complete, self.sandbox, report
        ).complete
        self.traits[name] = ActorTraits(is_team=True)

    async def complete(self, request: Request) -> Reply:
        """Raises TrinityError if there is no answer."""
        try:
            return await self._pool.complete(request)
        except ProviderError as error:
            raise TrinityError(f"The model does not answer: {error}") from None
        except TechnicalFailure as failure:
            raise TrinityError(f"No answer: {failure}") from None

    async def aclose(self) -> None:
        for close in (self._readers.close, self.sandbox.close, self._providers.close):
            await close()

    def _open(self, name: str, config: ModelConfig, adapter: Adapter | None = None) -> Complete:
        model = self._providers.named(name, config, adapter)
        model.provider()  # So that a missing key is refused now, and not at the first request.
        return Retrying(model.complete, model).complete


def config_of(choice: str | Mapping[str, Any] | None) -> ModelConfig:
    if not isinstance(choice, str | Mapping | None):
        raise BadInput(
            f"A model is a name, a dict like a [models] table, or a function: not a {type(choice).__name__}."
        )
    try:
        return ModelConfig(**choice) if isinstance(choice, Mapping) else model_from_variables(choice)
    except ValueError as error:
        raise BadInput(f"The model's table is not valid: {explain(error)}.") from None

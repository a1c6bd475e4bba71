"""A model as the user's own program names it, outside any run."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from trinity.config.loading import model_from_variables
from trinity.config.model import ModelConfig
from trinity.core.data import explain
from trinity.core.errors import BadInput, TrinityError
from trinity.core.model import Model, ProviderError, Reply, Request
from trinity.models.function import Function, FunctionModel
from trinity.models.providers import open_model
from trinity.models.retries import persist

ModelChoice = str | Mapping[str, Any] | Function | None


class Line:
    """A model, with its retries."""

    def __init__(self, choice: ModelChoice) -> None:
        self.model: Model
        self.calls_tools = False
        if callable(choice):
            self.model, self._retries = FunctionModel(choice), 0
            return
        try:
            config = ModelConfig(**choice) if isinstance(choice, Mapping) else model_from_variables(choice)
        except ValueError as error:
            raise BadInput(f"The model's table is not valid: {explain(error)}.") from None
        self.model, self._retries, self.calls_tools = open_model(config), config.retries, config.calls_tools

    async def ask(self, request: Request, address: str) -> Reply:
        attempt = partial(self.model.complete, request.model_copy(update={"address": address}))
        try:
            return await persist(attempt, self._retries, lambda error, seconds: None)
        except ProviderError as error:
            raise TrinityError(f"The model does not answer: {error}") from None

"""Teams at work: a crew of members, and the leaders that direct it. `OpenTeam` opens a saved one."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from trinity.config.team import SavedTeam, read_weights
from trinity.core.errors import BadInput
from trinity.core.text import explain
from trinity.harness.module import Harness
from trinity.harness.teams.conductor import conduct
from trinity.harness.teams.coordinator import CoordinatorHead, Decide, Move, MoveOptions, Readers, coordinate
from trinity.harness.teams.crew import Leader
from trinity.models.providers import Adapter


class OpenTeam:
    def __init__(self, saved: SavedTeam, folder: Path, readers: Readers) -> None:
        """Raises BadInput for a damaged harness, which would otherwise pass for a member that always fails."""
        for seat in saved.roster.seats:
            try:
                Harness.model_validate(seat.harness or {})
            except ValueError as error:
                raise BadInput(f"{folder}: the member {seat.name} is damaged ({explain(error)}).") from None
        self.saved, self._readers = saved, readers
        self._weights = partial(read_weights, folder, saved.weights or "")

    def leader(self, around: Callable[[Decide], Decide] = lambda decide: decide) -> Leader:
        """Return the leader. A run passes `around` to record a coordinator's moves, as they may vary by a rounding."""
        own = self.saved.leader
        return (
            partial(conduct, own) if own.kind == "conductor" else partial(coordinate, own.turns, around(self._decide))
        )

    def adapter_of(self, model: str) -> Adapter | None:
        """Return the trained weights of one of the roster's models, which only a conductor has."""
        own, weights = self.saved.leader, self.saved.weights
        return Adapter(weights, self._weights) if weights and own.kind == "conductor" and own.model == model else None

    @cached_property
    def _head(self) -> CoordinatorHead:
        return CoordinatorHead.load(self.saved.roster.names, self._weights())

    async def _decide(self, transcript: str, options: MoveOptions, _turn: int) -> Move:
        assert self.saved.leader.kind == "coordinator"
        return self._head.move(await self._readers.read(self.saved.leader.reader, transcript), options)

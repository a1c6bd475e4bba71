"""The settings of a search that may change after it has begun: its budget, and how its tasks are split."""

from typing import Any, Self

from trinity.config.discover import Discover
from trinity.core.data import Record
from trinity.core.errors import LimitReached

BUDGET = ("turns", "searches", "rounds")


class Terms(Record):
    turns: int
    searches: int
    rounds: int
    unseen_fraction: float
    accept_gaps: bool

    @classmethod
    def of(cls, config: Discover, orders: dict[str, Any] | None) -> Self:
        """Merge the project's settings with `orders` from the command line. The larger of two budgets applies."""
        own, given = config.model_dump(include={*cls.model_fields}), orders or {}
        raised = {name: max(own[name], given.get(name, own[name])) for name in (*BUDGET, "accept_gaps")}
        return cls(**raised, unseen_fraction=given.get("unseen_fraction", config.unseen_fraction))

    def spent(self, name: str) -> LimitReached:
        return LimitReached(
            f"The search has spent its {getattr(self, name)} {name}. Raise them with `trinity discover budget RUN "
            f"--{name} N`, or as discover.{name}, and run the same command; nothing is paid twice. Or go on with the "
            "rounds that are complete: `trinity discover split PROJECT --out RUN`."
        )

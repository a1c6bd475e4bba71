"""An environment needs only `reset` and `step`. Replace this one with yours, then run `trinity check`."""

import random
from typing import Any

from trinity import Driver, Observation, Receipt, Session


class Invoice(Driver):
    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        chance = random.Random((instance or {"seed": 0})["seed"])
        count, price, postage = (chance.randint(2, world["most"]) for _ in range(3))
        return Session(
            observation=Observation(
                text=f"An invoice comes to {count} * {price} + {postage} cents. What is the total?"
            ),
            action_schema={"type": "integer"},
            state={"total": count * price + postage},
        )

    def step(self, session: Session, action: Any) -> Receipt:
        right = action == session.state["total"]
        return Receipt(observation=Observation(text="Booked."), done=True, success=right, cost=1.0)


def create_driver(options: dict[str, Any]) -> Driver:
    return Invoice(options)

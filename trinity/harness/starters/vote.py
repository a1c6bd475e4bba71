"""Samples the actor's action several times, and takes the most common."""

from typing import Any


def run(inputs: dict[str, Any], carry: None) -> tuple[Any, None]:
    most, votes = inputs["parameters"]["votes"], [inputs["proposal"]]
    while True:
        best = max((each for each in votes if each is not None), key=votes.count, default=None)
        if len(votes) == most or (best is not None and 2 * votes.count(best) > most):
            return best, None
        votes.append(inputs["ask"](schema=inputs["action_schema"]))

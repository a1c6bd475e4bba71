"""What Trinity knows of particular TextArena games: their moves, difficulty axes and audit routes."""

from typing import Any

from trinity.core.driver import Axis, Route


class Game:
    """Any other game: moves are free text, and there is nothing to tune."""

    def action_schema(self, env: Any) -> dict[str, Any]:
        return {"type": "string"}

    def move(self, action: Any) -> str:
        return str(action)

    def axes(self, env: Any) -> list[Axis]:
        return []

    def routes(self, env: Any) -> list[Route]:
        return []


class GuessTheNumber(Game):
    def action_schema(self, env: Any) -> dict[str, Any]:
        return {"type": "integer", "minimum": env.min_number, "maximum": env.max_number}

    def move(self, action: Any) -> str:
        return f"[{int(action)}]"

    def axes(self, env: Any) -> list[Axis]:
        spans = {3, 6, 12, 24, env.max_number - env.min_number + 1}
        return [Axis(name="max_number", levels=[env.min_number + span - 1 for span in sorted(spans)])]

    def routes(self, env: Any) -> list[Route]:
        secret = env.game_number
        other = secret - 1 if secret > env.min_number else secret + 1
        return _routes(solution=[secret], wrong=[other], detour=[other, secret])


class Mastermind(Game):
    def action_schema(self, env: Any) -> dict[str, Any]:
        digit = {"type": "integer", "minimum": 1, "maximum": env.num_numbers}
        return {"type": "array", "items": digit, "minItems": env.code_length, "maxItems": env.code_length}

    def move(self, action: Any) -> str:
        return f"[{' '.join(str(int(digit)) for digit in action)}]"

    def axes(self, env: Any) -> list[Axis]:
        return [
            Axis(name="code_length", levels=sorted({2, 3, 4, env.code_length})),
            Axis(name="num_numbers", levels=sorted({4, 5, 6, env.num_numbers})),
        ]

    def routes(self, env: Any) -> list[Route]:
        secret = list(env.state.game_state["secret_code"])
        other = [digit % env.num_numbers + 1 for digit in secret]
        return _routes(solution=[secret], wrong=[other], detour=[other, secret])


def _routes(**actions: list[Any]) -> list[Route]:
    return [Route.model_validate({"kind": kind, "actions": route}) for kind, route in actions.items()]


GAMES: dict[str, type[Game]] = {"GuessTheNumber": GuessTheNumber, "Mastermind": Mastermind}

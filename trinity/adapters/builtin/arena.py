"""TextArena's one-player games. Options: `env_id`, and any argument of that game."""

import re
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import textarena
from textarena.envs.registration import ENV_REGISTRY

from trinity.core.driver import Axis, Driver, Observation, Receipt, Route, Session
from trinity.core.errors import BadInput


class Game:
    """A game's moves, difficulty axes and audit routes. By default, moves are free text and nothing can be tuned."""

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
        return _guessing_routes(secret, other)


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
        return _guessing_routes(secret, other)


def _guessing_routes(secret: Any, other: Any) -> list[Route]:
    actions = {"solution": [secret], "wrong": [other], "detour": [other, secret]}
    return [Route.model_validate({"kind": kind, "actions": route}) for kind, route in actions.items()]


GAMES: dict[str, type[Game]] = {"GuessTheNumber": GuessTheNumber, "Mastermind": Mastermind}


class TextArena(Driver):
    # TextArena seeds the `random` module, whose state the worker keeps apart for each episode.
    shares_process = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        # The raw variant gives each message once; the others repeat the whole history at every step.
        self._env_id = f"{str(options.get('env_id')).removesuffix('-raw')}-raw"
        if self._env_id not in ENV_REGISTRY:
            raise BadInput('options.env_id must name a TextArena game, such as env_id = "GuessTheNumber-v0"')
        self._game = GAMES.get(self._env_id.split("-")[0], Game)()

    def fingerprint(self) -> str:
        return f"textarena {version('textarena')}, driver 1"

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        env = textarena.make(self._env_id, **{name: value for name, value in world.items() if name != "env_id"})
        try:
            env.reset(num_players=1, seed=(instance or {"seed": 0})["seed"])
        except AssertionError as error:
            raise BadInput(f"{world['env_id']} cannot start with one player ({error}); choose a solo game") from None
        # The game's state holds its secret, which is what tells two instances with one opening text apart.
        state = {"env": env, "game": env.state.game_state}
        return Session(observation=_new_messages(env), action_schema=self._game.action_schema(env), state=state)

    def step(self, session: Session, action: Any) -> Receipt:
        env = session.state["env"]
        done, _ = env.step(self._game.move(action))
        if not done:
            return Receipt(observation=_new_messages(env))
        rewards, details = env.close()
        # A lost game may be paid a share of the reward for its progress.
        won = rewards[0] >= 1 and not details[0].get("invalid_move")
        return Receipt(
            observation=Observation(text="You won." if won else "You lost."),
            done=True,
            success=won,
            reward=rewards[0],
            feedback=None if won else details[0].get("reason"),
        )

    def design_contract(self, world: dict[str, Any]) -> list[Axis]:
        return self._game.axes(self.reset(world).state["env"])

    def creator_audit_plan(self, world: dict[str, Any], instance: dict[str, Any]) -> list[Route]:
        return self._game.routes(self.reset(world, instance).state["env"])


def _new_messages(env: Any) -> Observation:
    _, messages = env.get_observation()
    texts = [text.strip() for _, text, kind in messages if kind != textarena.ObservationType.PLAYER_ACTION]
    return Observation(text="\n".join(texts))


def catalogue() -> Iterator[dict[str, Any]]:
    """List the games, except those that download corpora or call a model. Only running one shows if it is solo."""
    for env_id, spec in ENV_REGISTRY.items():
        if env_id.endswith("-v0-raw") and isinstance(spec.entry_point, str):
            module, _, game = spec.entry_point.partition(":")
            file = Path(textarena.__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py")
            if file.is_file() and not re.search("nltk|word_lists|OpenRouter|openai", file.read_text("utf-8")):
                name = env_id.removesuffix("-raw")
                about = {"description": f"The TextArena game {name}.", "action_budget": 50}
                yield {"name": name, "aliases": [name.removesuffix("-v0"), game], "options": {"env_id": name}} | about

"""minigrid's BabyAI levels. Options: `env_id`, `observe` ("text", "image" or "both"), and the level's arguments."""

import inspect
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator
from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT
from minigrid.utils.baby_ai_bot import BabyAIBot

from trinity.adapters.loading import docstring_summary
from trinity.core.driver import Axis, Driver, Observation, Receipt, Route, Session, png
from trinity.core.errors import BadInput

#: In the order of minigrid's own numbers.
ACTIONS = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle")
_LEVELS = {"room_size": (4, 5, 6, 8), "num_dists": (1, 2, 4, 8)}
_DOOR_STATES = ("open", "closed", "locked")


class BabyAI(Driver):
    shares_process = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        if options.get("env_id") not in gymnasium.registry or not options["env_id"].startswith("BabyAI-"):
            raise BadInput('options.env_id must name a BabyAI level, such as env_id = "BabyAI-GoToObjS6-v1"')
        self._observe = options.get("observe", "text")
        if self._observe not in ("text", "image", "both"):
            raise BadInput('options.observe must be "text", "image" or "both"')

    def fingerprint(self) -> str:
        return f"minigrid {version('minigrid')}, driver 1"

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        env = _start(world, instance)
        observation = self._observation(env, f"Mission: {env.mission}.")
        return Session(observation=observation, action_schema={"type": "string", "enum": [*ACTIONS]}, state=env)

    def initial_state(self, world: dict[str, Any], instance: dict[str, Any]) -> list[Any]:
        env = _start(world, instance)
        return [env.mission, env.hash()]

    def step(self, session: Session, action: Any) -> Receipt:
        _, reward, ended, cut_off, _ = session.state.step(ACTIONS.index(action))
        won = bool(ended and reward > 0)
        return Receipt(observation=self._observation(session.state), done=ended or cut_off, success=won, reward=reward)

    def close(self, session: Session) -> None:
        session.state.close()

    def design_contract(self, world: dict[str, Any]) -> list[Axis]:
        arguments = inspect.signature(type(_start(world, None))).parameters
        return [Axis(name=name, levels=levels) for name, levels in _LEVELS.items() if name in arguments]

    def validate_design(self, world: dict[str, Any], design: dict[str, Any]) -> list[str]:
        # minigrid tries for ever to place objects that do not fit.
        env = _start(world, None)
        floor = (design.get("room_size", env.room_size) - 2) ** 2
        objects = design.get("num_dists", getattr(env, "num_dists", getattr(env, "num_objs", 1)))
        return [f"{objects} objects do not fit a room of {floor} cells"] if 2 * objects + 1 > floor else []

    def creator_audit_plan(self, world: dict[str, Any], instance: dict[str, Any]) -> list[Route]:
        solution = list(_expert(_start(world, instance)))
        return [
            Route(kind="solution", actions=solution),
            Route(kind="wrong", actions=solution[:-1] or ["drop"]),
            Route(kind="detour", actions=["turn left", "turn right", *solution]),
        ]

    def _observation(self, env: Any, *opening: str) -> Observation:
        lines, images = list(opening), []
        if self._observe != "image":
            lines.append(_describe(env))
        if self._observe != "text":
            images.append(png(env.get_frame(agent_pov=True, tile_size=32)))
        return Observation(text="\n".join(lines), images=images)


def _start(world: dict[str, Any], instance: dict[str, Any] | None) -> Any:
    arguments = {name: value for name, value in world.items() if name not in ("env_id", "observe")}
    env = gymnasium.make(world["env_id"], disable_env_checker=True, **arguments).unwrapped
    env.reset(seed=(instance or {"seed": 0})["seed"])
    return env


def _expert(env: Any) -> Iterator[str]:
    bot = BabyAIBot(env)
    while (action := int(bot.replan())) < len(ACTIONS):
        yield ACTIONS[action]
        if any(env.step(action)[2:4]):
            return


def _describe(env: Any) -> str:
    """What lies in the agent's field of view, and no more."""
    view = env.gen_obs()["image"]
    middle, own_row = view.shape[0] // 2, view.shape[1] - 1
    seen = []
    for ahead in range(view.shape[1]):
        for column in range(view.shape[0]):
            kind, colour, state = view[column, own_row - ahead]
            name = IDX_TO_OBJECT[kind]
            if name in ("key", "ball", "box", "door") and (ahead, column) != (0, middle):
                door = f" ({_DOOR_STATES[state]})" if name == "door" else ""
                seen.append(f"a {IDX_TO_COLOR[colour]} {name}{door} {_place(ahead, column - middle)}")
    walls = [ahead for ahead in range(1, view.shape[1]) if IDX_TO_OBJECT[view[middle, own_row - ahead, 0]] == "wall"]
    seen += [f"a wall {ahead} ahead" for ahead in walls[:1]]
    held = f" You carry a {env.carrying.color} {env.carrying.type}." if env.carrying else ""
    return f"You see {', '.join(seen) or 'nothing'}.{held}"


def _place(ahead: int, side: int) -> str:
    parts = [f"{ahead} ahead"] if ahead else []
    return " and ".join(parts + ([f"{abs(side)} {'right' if side > 0 else 'left'}"] if side else []))


def catalogue() -> Iterator[dict[str, Any]]:
    for env_id, spec in gymnasium.registry.items():
        if env_id.startswith("BabyAI-") and isinstance(spec.entry_point, str):
            level = load_env_creator(spec.entry_point)
            family = spec.entry_point.rpartition(":")[2]
            names = {"name": env_id, "aliases": [family, env_id.split("-")[1]], "family": family}
            yield names | {"options": {"env_id": env_id}, "description": docstring_summary(level), "action_budget": 64}

"""Any Gymnasium environment with discrete actions."""

import os
import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import gymnasium
import numpy
from pydantic import ConfigDict, Field

from trinity.adapters.loading import read_options
from trinity.core.data import Record, digest, legible
from trinity.core.driver import Driver, Observation, Receipt, Session, png
from trinity.core.errors import BadInput

_PROBE_STEPS, _MAX_NUMBERS = 20, 2000


class GymOptions(Record):
    """A Gymnasium environment with discrete actions. Further options are passed to `gymnasium.make`."""

    model_config = ConfigDict(extra="allow")

    env_id: str
    """Its id. With `"package:Env-v0"`, that package is imported first."""
    instructions: str = ""
    """Tells the agent what the task is."""
    actions: tuple[str, ...] | None = None
    """A name for each action, in order."""
    repeat: int = Field(default=1, ge=1, le=10_000)
    """Steps of the environment for one action."""
    success_threshold: float | None = None
    """The least return that wins. By default, the environment's `reward_threshold`."""
    observe: Literal["text", "image", "both"] = "text"
    """What the agent is shown."""


@dataclass
class _GymState:
    env: Any
    options: GymOptions
    actions: list[str]
    threshold: float
    total: float = 0


class Gymnasium(Driver):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        sys.path.append(str(Path.cwd()))  # The environment may be registered by a file in the project's folder.

    def fingerprint(self) -> str:
        return f"gymnasium {version('gymnasium')}, driver 1"

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        episode = _make(options := read_options(GymOptions, world))
        seen, _ = episode.env.reset(seed=(instance or {"seed": 0})["seed"])
        observation = _observation(episode, seen, options.instructions)
        return Session(
            observation=observation, action_schema={"type": "string", "enum": episode.actions}, state=episode
        )

    def step(self, session: Session, action: Any) -> Receipt:
        episode: _GymState = session.state
        before, number = episode.total, int(episode.env.action_space.start) + episode.actions.index(action)
        for _ in range(episode.options.repeat):
            seen, reward, ended, cut_off, _ = episode.env.step(number)
            episode.total += float(reward)
            if ended or cut_off:
                break
        # If the threshold is 0 or less, idling until the time limit must not count as a success.
        finished = ended or (cut_off and episode.threshold > 0)
        return Receipt(
            observation=_observation(episode, seen),
            done=bool(ended or cut_off),
            success=bool(finished and episode.total >= episode.threshold),
            reward=episode.total - before,
            score=episode.total,
        )

    def initial_state(self, world: dict[str, Any], instance: dict[str, Any]) -> str:
        """Hash the results of some fixed actions, since a seed may only show later in the episode."""
        env, chance = _make(read_options(GymOptions, world)).env, random.Random(0)
        trace = [env.reset(seed=instance["seed"])[0]]
        for _ in range(_PROBE_STEPS):
            seen, reward, ended, cut_off, _ = env.step(
                int(env.action_space.start) + chance.randrange(env.action_space.n)
            )
            trace += [seen, reward]
            if ended or cut_off:
                break
        env.close()
        return digest([world["env_id"], repr(_as_json(trace))])

    def close(self, session: Session) -> None:
        session.state.env.close()


def _make(options: GymOptions) -> _GymState:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    drawing: dict[str, Any] = {} if options.observe == "text" else {"render_mode": "rgb_array"}
    try:
        env = gymnasium.make(options.env_id, disable_env_checker=True, **drawing | (options.model_extra or {}))
    except gymnasium.error.Error as error:
        raise BadInput(f'options.env_id: {error} If a package registers it, write "package:{options.env_id}"') from None
    if not isinstance(space := env.action_space, gymnasium.spaces.Discrete):
        raise BadInput(
            f"the actions of {options.env_id} are {type(space).__name__}, not Discrete; write a driver for it"
        )
    actions = [*(options.actions or map(str, range(space.start, space.start + space.n)))]
    if not len({*actions}) == len(actions) == space.n:
        raise BadInput(f"options.actions must hold {space.n} different names, in the order of their numbers")
    own = env.spec.reward_threshold if env.spec else None
    if (threshold := own if options.success_threshold is None else options.success_threshold) is None:
        raise BadInput(f"{options.env_id} does not say which return is a success; set options.success_threshold")
    return _GymState(env, options, actions, threshold)


def _observation(episode: _GymState, seen: Any, opening: str = "") -> Observation:
    lines, observe = [opening], episode.options.observe
    if observe != "image":
        drawn = episode.env.render() if episode.env.render_mode == "ansi" else None
        lines.append(drawn or f"Observation: {legible(_as_json(seen, _MAX_NUMBERS))}")
    return Observation(text="\n".join(lines).strip(), images=[] if observe == "text" else [png(episode.env.render())])


def _as_json(value: Any, most: float = numpy.inf) -> Any:
    """An observation as JSON, with four significant digits. Raises BadInput for an array of over `most` numbers."""
    if isinstance(value, numpy.ndarray | numpy.generic):
        if value.size > most:
            raise BadInput(f'its observation holds {value.size} numbers; set options.observe = "image"')
        return _as_json(value.tolist())
    if isinstance(value, Mapping):
        return {str(name): _as_json(item, most) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item, most) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if numpy.isfinite(value) else str(value)
    return value

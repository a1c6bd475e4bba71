"""What an episode is given, in the host or on a Dask worker."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from trinity.adapters.playable import Case
from trinity.config.task import AgentConfig
from trinity.core.data import JsonObject, Record
from trinity.core.model import Complete
from trinity.harness.agent import ActorTraits
from trinity.harness.clients import ModelNames
from trinity.harness.module import Harness


class EpisodeSetup(Record):
    """All that decides an episode, besides its environment and the replies."""

    #: The address that its calls lie under.
    scope: str
    world: JsonObject
    case: Case
    harness: Harness
    agent: AgentConfig
    traits: ActorTraits
    action_budget: int
    #: How long the user's own agent may do nothing.
    agent_seconds: float = 60
    #: For the user's own agent: where its model names go, and the model behind `llm.environment`.
    names: ModelNames | None = None
    environment_traits: ActorTraits = ActorTraits()
    #: It is not yet known whether that agent uses several names. Until it does, its one name gets the actor.
    may_use_one_name: bool = False
    #: None if only a win counts.
    score_range: tuple[float, float] | None


@dataclass(frozen=True)
class HostLink:
    """The callbacks through which an episode reaches the host."""

    complete: Complete
    #: Stores an image, and gives its hash.
    put: Callable[[bytes], str]
    #: The episode adds to this the time that each module's code takes.
    module_ns: Counter[str] = field(default_factory=Counter)

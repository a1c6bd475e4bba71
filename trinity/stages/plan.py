"""The stages, and what each reads."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from trinity.stages.analyse.stage import Analysis, analyse
from trinity.stages.discover.stage import Handoff, discover
from trinity.stages.explore.stage import Exploration, explore, explore_unseen
from trinity.stages.output import Output
from trinity.stages.route.results import Results
from trinity.stages.route.stage import evaluate, route
from trinity.stages.team.conductor import train_conductor
from trinity.stages.team.coordinator import train_coordinator
from trinity.stages.team.profile import Profile, profile
from trinity.stages.team.results import TeamResults
from trinity.stages.train.results import Training
from trinity.stages.train.stage import train


@dataclass(frozen=True)
class Stage:
    #: Takes a context, then the output of each stage in `needs`.
    run: Callable[..., Awaitable[Output]]
    needs: tuple[str, ...]
    output: type[Output]


STAGES = {
    "discover": Stage(discover, (), Handoff),
    "explore": Stage(explore, ("discover",), Exploration),
    "analyse": Stage(analyse, ("explore",), Analysis),
    "train": Stage(train, ("discover", "explore", "analyse"), Training),
    "explore-unseen": Stage(explore_unseen, ("discover", "train"), Exploration),
    "route": Stage(route, ("discover", "train"), Results),
    "evaluate": Stage(evaluate, ("discover",), Results),
    "profile": Stage(profile, ("discover",), Profile),
    "coordinator": Stage(train_coordinator, ("discover", "profile"), TeamResults),
    "conductor": Stage(train_conductor, ("discover", "profile"), TeamResults),
}
WHOLE_RUN = ("discover", "explore", "analyse", "train", "route")


def before(name: str) -> list[str]:
    """Every stage that this one rests on, in order."""
    found = {each for need in STAGES[name].needs for each in (*before(need), need)}
    return [stage for stage in STAGES if stage in found]

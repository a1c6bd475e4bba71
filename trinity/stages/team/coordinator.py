"""Training the coordinator, and its baselines."""

import dataclasses
from functools import partial

import numpy as np

from trinity.config.saved_team import SavedCoordinator, SavedTeam
from trinity.core.data import sha256
from trinity.runtime.context import Context
from trinity.stages.discover.stage import Handoff
from trinity.stages.team.ground import Ground, Reward, ground_of
from trinity.stages.team.paths import Paths, States
from trinity.stages.team.pool import Entry
from trinity.stages.team.profile import Profile
from trinity.stages.team.results import TeamResults, take_test
from trinity.stages.team.searches import Search, greedy
from trinity.stages.team.space import Space
from trinity.stages.team.trials import Played
from trinity.teams.coordinator import Move, Options
from trinity.teams.head import Array, Head


async def train_coordinator(context: Context, handoff: Handoff, profile: Profile) -> TeamResults:
    settings, ground, states = context.project.coordinator, ground_of(context, handoff, profile), States(context)
    paths = Paths(ground, states)
    wanted = dict.fromkeys(settings.baselines)
    context.progress.begin("coordinator", settings.generations * (1 + len(wanted.keys() - {"imitation"})))
    search = Search(ground, paths, await _space(ground, paths, states), ground.reward)
    baselines = {
        "unpriced": ("coordinator without the price term", dataclasses.replace(search, reward=Reward()).evolve),
        "random-search": ("random search", search.search_at_random),
        "imitation": ("imitation", search.imitate),
        "reinforce": ("REINFORCE", search.reinforce),
    }
    methods = [("coordinator", search.evolve), *(baselines[name] for name in wanted)]
    heads = {name: await context.tracker.task(f"train {name}", method) for name, method in methods}

    async def contend(head: Head, label: str, entry: Entry) -> Played:
        return await paths.play(label, greedy(head), entry, "test")

    weights, leader = heads["coordinator"].save(), SavedCoordinator(reader=settings.reader, turns=settings.turns)
    team = SavedTeam(roster=ground.roster, leader=leader, weights=sha256(weights))
    return await take_test(
        ground, handoff, team, weights, {name: partial(contend, head) for name, head in heads.items()}
    )


async def _space(ground: Ground, paths: Paths, states: States) -> Space:
    """From the states that the strongest member passes through, whose replies the profile has paid for."""
    settings = ground.trials.context.project.coordinator

    def strongest(_: Array, options: Options, __: int) -> Move:
        return Move(part="worker", member=next(iter(options["worker"]), None))

    walks = await paths.walk([(strongest, entry) for entry in ground.entries])
    hidden = np.array([fork.state[0] for walk in walks for fork, _ in walk.steps if fork.state is not None])
    none = np.zeros((2, 0, hidden.shape[1]), np.float32)
    directions = states[await states.read(None, settings.offsets)] if settings.offsets else none
    return Space.over(ground.roster.names, hidden, settings.directions, directions)

"""Training the coordinator, and its baselines."""

import dataclasses
from functools import partial

import numpy as np

from trinity.config.team import SavedCoordinator, SavedTeam
from trinity.core.data import sha256
from trinity.harness.teams.coordinator import Array, CoordinatorHead, Move, MoveOptions
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.results import Profile, TeamResults
from trinity.runtime.context import Context
from trinity.stages.team.episodes import Played
from trinity.stages.team.paths import Paths, RecordedStates
from trinity.stages.team.pool import TaskCase
from trinity.stages.team.results import take_test
from trinity.stages.team.searches import HeadSearch, greedy
from trinity.stages.team.space import Space
from trinity.stages.team.training_data import Reward, TeamTrainingData, training_data_of


async def train_coordinator(context: Context, handoff: Handoff, profile: Profile) -> TeamResults:
    settings, training = context.project.coordinator, training_data_of(context, handoff, profile)
    states = RecordedStates(context)
    paths = Paths(training, states)
    wanted = dict.fromkeys(settings.baselines)
    context.progress.begin("coordinator", settings.generations * (1 + len(wanted.keys() - {"imitation"})))
    search = HeadSearch(training, paths, await _space(training, paths, states), training.reward)
    baselines = {
        "unpriced": ("coordinator without the price term", dataclasses.replace(search, reward=Reward()).evolve),
        "random-search": ("random search", search.search_at_random),
        "imitation": ("imitation", search.imitate),
        "reinforce": ("REINFORCE", search.reinforce),
    }
    methods = [("coordinator", search.evolve), *(baselines[name] for name in wanted)]
    heads = {name: await context.tracker.task(f"train {name}", method) for name, method in methods}

    async def contend(head: CoordinatorHead, label: str, task_case: TaskCase) -> Played:
        return await paths.play(label, greedy(head), task_case, "test")

    weights, leader = heads["coordinator"].save(), SavedCoordinator(reader=settings.reader, turns=settings.turns)
    team = SavedTeam(roster=training.roster, leader=leader, weights=sha256(weights))
    return await take_test(
        training, handoff, team, weights, {name: partial(contend, head) for name, head in heads.items()}
    )


async def _space(training: TeamTrainingData, paths: Paths, states: RecordedStates) -> Space:
    """Build the search space from the states of the strongest member's episodes, which the profile has paid for."""
    settings = training.player.context.project.coordinator

    def strongest(_: Array, options: MoveOptions, __: int) -> Move:
        return Move(part="worker", member=next(iter(options["worker"]), None))

    walks = await paths.walk([(strongest, task_case) for task_case in training.cases])
    hidden = np.array([fork.state[0] for walk in walks for fork, _ in walk.steps if fork.state is not None])
    none = np.zeros((2, 0, hidden.shape[1]), np.float32)
    directions = states[await states.read(None, settings.offsets)] if settings.offsets else none
    return Space.over(training.roster.names, hidden, settings.directions, directions)

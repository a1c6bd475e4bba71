"""The built-in drivers, on the real packages."""

import asyncio

import pytest

from trinity.adapters.builtin.reasoning import INTEGER_ANSWERS, ReasoningGym
from trinity.adapters.check import check_tasks
from trinity.adapters.environment import Environments
from trinity.config.task import Task
from trinity.core.errors import TechnicalFailure
from trinity.stages.train.worlds.audits import Auditor
from trinity.stages.train.worlds.evolver import Design

GUESS = Task(id="guess", driver="textarena", options={"env_id": "GuessTheNumber-v0", "max_number": 100})
TASKS = [
    GUESS,
    Task(id="code", driver="textarena", options={"env_id": "Mastermind-v0"}),
    Task(id="goto", driver="minigrid", options={"env_id": "BabyAI-GoToObjS6-v1"}),
    Task(id="local", driver="minigrid", options={"env_id": "BabyAI-GoToLocal-v0", "observe": "both"}, action_budget=40),
    Task(id="sums", driver="reasoning-gym", options={"dataset": "chain_sum"}),
    Task(id="words", driver="reasoning-gym", options={"dataset": "word_sequence_reversal"}),
]


@pytest.fixture(scope="module")
def wait():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def environments(wait, tmp_path_factory):
    environments = Environments(tmp_path_factory.mktemp("drivers"), 60)
    yield environments
    wait(environments.aclose())


async def play(environment, actions, seed=1):
    async with environment.session(environment.task.options, {"seed": seed}) as session:
        return [await session.step(action) for action in actions]


def test_they_keep_the_contract(wait, environments):
    assert wait(check_tasks(environments, TASKS)) == dict.fromkeys(task.id for task in TASKS)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.id)
def test_their_hardest_tuned_world_passes_every_audit(wait, environments, task):
    # Drawing every frame of the blind policies' games would take half a minute.
    task = task.model_copy(update={"options": {key: value for key, value in task.options.items() if key != "observe"}})
    environment = environments.of(task)
    axes = wait(environment.axes())
    audits = wait(
        Auditor(environment, environment, 0).audit(Design(axes, {axis.name: axis.levels[-1] for axis in axes}))
    ).audits
    assert len(audits) >= 5 and [each for each in audits if each.problem] == []


def test_a_near_miss_with_a_high_reward_is_a_loss(wait, environments):
    environment = environments.of(GUESS)
    [secret] = wait(environment.routes(GUESS.options, {"seed": 1}))[0].actions
    last = wait(play(environment, [secret + 1] * 3))[-1]
    assert last.done and last.reward > 0.9 and not last.success


def test_games_that_draw_from_the_global_generator_do_not_disturb_each_other(wait, environments):
    environment = environments.of(Task(id="t", driver="textarena", options={"env_id": "2048-v0-easy"}))
    moves = ["[Up]", "[Left]", "[Down]", "[Right]"] * 2

    async def side_by_side():
        return await asyncio.gather(play(environment, moves, 1), play(environment, moves, 2))

    assert wait(side_by_side())[0] == wait(play(environment, moves, 1))


def test_a_scorer_that_evaluates_answers_lets_the_right_one_win_and_none_touch_the_host(wait, environments, tmp_path):
    environment = environments.of(Task(id="t", driver="reasoning-gym", options={"dataset": "binary_matrix"}))
    [receipt] = wait(play(environment, [f"open({str(tmp_path / 'touched')!r}, 'w')"]))
    assert not receipt.success and not (tmp_path / "touched").exists()
    solution = wait(environment.routes(environment.task.options, {"seed": 1}))[0]
    assert wait(play(environment, solution.actions))[-1].success


def test_babyai_shows_pictures_when_asked(wait, environments):
    [receipt] = wait(play(environments.of(TASKS[3]), ["turn left"]))
    assert receipt.observation.images[0].startswith(b"\x89PNG") and receipt.observation.text.startswith("You see")


@pytest.mark.parametrize(
    ("driver", "options", "message"),
    [
        ("reasoning-gym", {"dataset": "nothing"}, "options.dataset must name"),
        ("reasoning-gym", {"dataset": "gcd", "max": 3}, "options.max is not a setting of gcd; use max_numbers"),
        ("textarena", {"env_id": "TicTacToe-v0"}, "choose a solo game"),
        ("minigrid", {}, "options.env_id must name"),
    ],
)
def test_bad_options_say_what_to_write(wait, environments, driver, options, message):
    with pytest.raises(TechnicalFailure, match=message):
        wait(play(environments.of(Task(id="t", driver=driver, options=options)), []))


@pytest.mark.parametrize("dataset", sorted(INTEGER_ANSWERS))
def test_data_sets_with_integer_actions_can_always_be_won(dataset):
    world = {"dataset": dataset}
    driver = ReasoningGym(world)
    for instance in driver.instance_manifest(world, 20, 0):
        [answer] = driver.creator_audit_plan(world, instance)[0].actions
        assert driver.step(driver.reset(world, instance), answer).success

"""An episode that a harness does not change is copied, so that no model, driver or agent runs again."""

import asyncio
import json
from dataclasses import replace

import pytest

from tests.support.exports import export_harness
from tests.support.one_stage import in_stage
from tests.support.plain_agents import chat, module
from tests.support.projects import DRIVER, TASKS, rows, run, write_project
from tests.support.shop_agents import with_anthropic, with_openai
from tests.support.shop_model import CASES, ShopModel
from trinity.adapters.builtin.agent import OwnAgent
from trinity.adapters.playable import Case
from trinity.core.errors import LimitReached
from trinity.core.progress import Progress
from trinity.harness.export import read_export
from trinity.harness.module import Harness
from trinity.ledger.run import verified
from trinity.reports.usage import episode_costs
from trinity.reports.verified import verified_runs
from trinity.runtime.evaluate import compare
from trinity.runtime.player import EpisodeSpec
from trinity.stages.pipeline.replay import replay
from trinity.stages.pipeline.stages import STAGES

BARE = Harness()


def harness(hook, body, inputs=("observation",)):
    return Harness.model_validate({"modules": [module(hook, body, inputs)]})


SILENT = harness("advise", "None")
SPEAKS_ON_ITEM_1 = harness("advise", "'Look.' if 'item1 ' in inputs['observation']['text'] else None")
CHANGES = {
    "a note": harness("advise", "'Look.'"),
    "a prompt": Harness(system_prompt="Other."),
    "another action": harness("act", "1"),
    "a crash": harness("advise", "1 / 0"),
    "a further call": harness("advise", "inputs['ask']('Well?') and None", ["ask"]),
}


def with_quiz(server, folder, work, driver=DRIVER, **task):
    """Return `await work(context, spec)` for one case of the quiz, and how often its driver was asked to step."""
    counting = driver.replace("session, action):", "session, action):\n        print(file=open(STEPS, 'a'))")
    (steps := folder / "steps").touch()

    async def on_a_case(context):
        [own] = context.project.tasks
        case = await context.environments.of(own).case(own.options, {"seed": 1})
        return await work(context, EpisodeSpec(own, "practice", case))

    project = write_project(
        folder / "p", server.url, driver=f"STEPS = {str(steps)!r}{counting}", tasks=[TASKS[0] | task]
    )
    return in_stage(project, on_a_case), len(steps.read_text())


def with_agent(folder, agent, work, provider="openai"):
    """Return `await work(context, specs)` for two cases, the cases that the agent was run on, and the paid calls."""
    runs = []

    def counted(case, llm):
        runs.append(case)
        return agent(case, llm)

    async def on_cases(context):
        [task] = context.project.tasks
        context.environments.adopt(task, OwnAgent(counted, CASES[:2], lambda case, output: (0, output), None))
        specs = [EpisodeSpec(task, "test", Case(id=str(at), instance=case)) for at, case in enumerate(CASES[:2])]
        return await work(context, specs)

    with ShopModel() as shop:
        tables = {"models": {"own": shop.table(provider)}, "tasks": [{"id": "t", "driver": "agent"}]}
        return in_stage(write_project(folder / "p", shop.url, **tables), on_cases), runs, len(shop.requests)


def test_only_a_harness_that_changes_no_request_and_no_action_is_unchanged(server, tmp_path):
    async def work(context, spec):
        episode = await context.player.play(context.address, BARE, spec)
        recorded = [*context.journal.entries("call", "episode", "playback")]
        with context.calls.closed():
            tried = CHANGES | {"nothing": SILENT}
            same = [name for name, each in tried.items() if await context.player.is_unchanged(each, episode.address)]
        assert [*context.journal.entries("call", "episode", "playback")] == recorded
        assert not await context.player.is_unchanged(SILENT, "no/such/episode")
        return same

    assert with_quiz(server, tmp_path, work) == (["nothing"], 1) and len(server.requests) == 1


def test_a_copy_runs_no_driver_and_has_its_own_notes_but_other_trials_are_played(server, tmp_path):
    server.policy = lambda _: '{"answer": 1}'
    noted = harness("repair", "1", ["problem"])

    async def work(context, spec):
        table = await compare(context, context.address, [BARE, SILENT, noted], [spec, replace(spec, trial=2)])
        assert await context.player.is_unchanged(BARE, table[SILENT][0].address)
        return table[BARE], table[SILENT]

    (bare, silent), steps = with_quiz(server, tmp_path, work)
    assert (steps, len(server.requests)) == (2, 2)
    assert [(each.same_as, each.trial, each.requests) for each in silent] == [
        (each.address, trial, each.requests) for trial, each in enumerate(bare, 1)
    ]
    assert len({each.requests for each in bare}) == 2


def test_a_harness_that_plays_a_case_again_gets_a_new_draw_which_its_rivals_there_share(server, tmp_path):
    async def work(context, spec):
        play = context.player.play
        first, second = [await play(context.address.at(node=node), BARE, spec) for node in "ab"]
        return first, second, await play(context.address.at(node="b"), SILENT, spec)

    (first, second, rival), steps = with_quiz(server, tmp_path, work)
    assert first.requests != second.requests == rival.requests and (rival.same_as, steps) == (second.address, 2)


def test_an_episode_that_a_module_broke_off_stands_for_no_other(server, tmp_path):
    async def work(context, spec):
        broken = await context.player.play(context.address, harness("veto", "1 / 0"), spec)
        return await context.player.is_unchanged(BARE, broken.address)

    assert with_quiz(server, tmp_path, work) == (False, 0)


def test_a_task_that_does_not_replay_is_always_played(server, tmp_path):
    async def work(context, spec):
        table = await compare(context, context.address, [BARE, SILENT], [spec])
        return await context.player.is_unchanged(SILENT, table[BARE][0].address)

    assert with_quiz(server, tmp_path, work, replayable=False) == (False, 2)


@pytest.mark.parametrize(("agent", "provider"), [(with_openai, "openai"), (with_anthropic, "anthropic")])
def test_an_agents_tools_run_again_only_on_the_cases_that_a_harness_touches(tmp_path, agent, provider):
    async def work(context, specs):
        table = await compare(context, context.address, [BARE, SPEAKS_ON_ITEM_1], specs)
        address = table[BARE][0].address
        assert not any(await asyncio.gather(*(context.player.is_unchanged(x, address) for x in CHANGES.values())))
        return table.pairs(BARE, SPEAKS_ON_ITEM_1)

    [(bare, copy), (other, touched)], runs, paid = with_agent(tmp_path, agent, work, provider)
    assert (len(runs), paid) == (3, 6)
    assert copy.model_copy(update={"address": copy.same_as, "harness": "bare", "same_as": None}) == bare
    assert touched.same_as is None and not {*touched.requests} & {*other.requests}


@pytest.mark.parametrize(
    ("settings", "played"),
    [({"user": "private", "metadata": {"id": "private"}}, 2), ({"vendor": {"api_key": "private"}}, 4)],
)
def test_a_playback_holds_no_customers_id_and_no_credential(tmp_path, settings, played):
    async def work(context, specs):
        await compare(context, context.address, [BARE, SILENT], specs)
        return json.dumps([*context.journal.entries("playback")])

    kept, runs, paid = with_agent(tmp_path, lambda case, llm: chat(llm, "\nHi.\n", case["question"], **settings), work)
    assert "private" not in kept and (len(runs), paid) == (played, 2)


def test_training_shares_the_episodes_and_the_replies_of_exploration(reference, server, tmp_path, monkeypatch):
    async def train(context, handoff, exploration, analysis):
        explored = exploration.episodes[0]
        spec = EpisodeSpec(context.project.task(explored.task), "practice", explored.case)
        context.calls.close()
        assert await context.player.is_unchanged(SILENT, explored.address)
        for each, original in (BARE, explored.address), (harness("repair", "98", ["problem"]), None):
            episode = await context.player.play(context.address, each, spec)
            assert (episode.same_as, episode.requests) == (original, explored.requests)
        raise LimitReached("Seen enough.")

    monkeypatch.setitem(STAGES, "train", replace(STAGES["train"], run=train))
    with pytest.raises(LimitReached, match="Seen enough"):
        run(write_project(tmp_path / "p", server.url), tmp_path / "run", ["train"], source=reference.run)


def test_a_test_with_copies_stops_goes_on_replays_and_charges_each_arm_in_full(server, tmp_path):
    server.policy, out = lambda _: '{"answer": 1}', tmp_path / "run"
    given = {"export": read_export(export_harness(tmp_path / "export", modules=SILENT.modules)).as_json()}

    def evaluate(**tables):
        project = write_project(tmp_path / "p", server.url, tasks=[TASKS[0] | {"id": "shop"}], **tables)
        run(project, out, ["discover", "evaluate"], given=given)

    with pytest.raises(LimitReached):
        evaluate(limits={"max_calls": 5})
    evaluate()
    copies = "SELECT count(*) FROM events WHERE kind = 'episode' AND (payload->>'same_as') IS NOT NULL"
    assert rows(out, copies) == [(12,)] and len(server.requests) == 12
    with verified_runs([out]) as [tested]:
        base, trained = episode_costs(tested)
    assert (trained.calls, trained.tokens, trained.usd) == (1, base.tokens, base.usd) and base.usd
    assert trained.seconds > base.seconds > 0
    # Whichever arm was the copy, the two differ by the time of the module's code.
    by_harness = (
        "SELECT sum((payload->>'seconds')::DOUBLE) FROM events WHERE kind = 'duration' GROUP BY {0} ORDER BY {0}"
    )
    [(with_module,), (bare,)] = rows(out, by_harness.format("ends_with(payload->>'address', '=bare')"))
    times = rows(out, "SELECT payload->>'seconds' FROM events WHERE kind = 'module-time'")
    taken = sum(sum(json.loads(each).values()) for (each,) in times)
    assert len(times) == 12 and with_module - bare == pytest.approx(taken, abs=0.002)
    asyncio.run(replay(verified(out), Progress()))

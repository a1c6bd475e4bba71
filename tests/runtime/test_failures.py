import itertools
import json

import pytest

from tests.support.projects import DRIVER, TASKS, rows, run, trinity, write_project
from tests.support.server import Raw, Refusal, follower
from trinity.core.errors import LimitReached, TrinityError
from trinity.reports.metrics import measure

EXPLORE = ["discover", "explore"]
STEP = "    def step(self, session, action):\n"


def failing(when, error):
    def policy(body):
        if when(body):
            raise error
        return follower(body)

    return policy


def first(count):
    calls = itertools.count()
    return lambda _: next(calls) < count


def test_retry_after_is_waited_for_and_every_attempt_is_counted(server, tmp_path):
    server.policy = failing(first(1), Refusal(429, retry_after="1"))
    project = write_project(tmp_path / "p", server.url, limits={"concurrency": 1})
    metrics = measure([run(project, tmp_path / "run", EXPLORE)])
    assert server.requests[0] == server.requests[1] and server.times[1] - server.times[0] >= 1
    usage = metrics.model_usage
    assert (usage.calls, usage.refused_calls, metrics.accounting_complete) == (len(server.requests), 1, True)


def test_a_broken_reply_is_retried_and_counted_as_unknown_not_as_free(project, server, tmp_path):
    server.policy = failing(first(2), Raw("{"))
    metrics = measure([run(project, tmp_path / "run", EXPLORE)])
    assert (metrics.model_usage.unknown_calls, metrics.accounting_complete) == (2, False)
    assert metrics.model_usage.unknown_cost_bound > 0


def test_a_server_that_rejects_everything_stops_the_run_without_holes(reference, project, server, tmp_path):
    calls = itertools.count()
    server.policy = failing(lambda _: next(calls) >= 30, Refusal(400))
    with pytest.raises(TrinityError, match=r"models\.server does not answer: HTTP 400"):
        run(project, tmp_path / "run")
    server.policy = follower
    assert measure([run(project, tmp_path / "run")]).scores == measure([reference.run]).scores


def test_a_driver_that_dies_once_is_started_again_and_its_reply_is_not_bought_again(reference, server, tmp_path):
    dying = "        import os\n        if os.path.exists('die'): os.remove('die'); os._exit(1)\n"
    project = write_project(tmp_path / "p", server.url, driver=DRIVER.replace(STEP, STEP + dying))
    run(project, tmp_path / "run", ["discover"])
    (project / "die").touch()
    run(project, tmp_path / "run", EXPLORE)
    assert not (project / "die").exists() and len(server.requests) == 10
    assert rows(tmp_path / "run", "SELECT count(*) FROM episodes WHERE outcome <> 'failed'") == [(10,)]


def test_a_stage_in_which_every_episode_failed_can_be_tried_again(server, tmp_path):
    down = "        import os\n        assert not os.path.exists('down'), 'back end is down'\n"
    project = write_project(tmp_path / "p", server.url, driver=DRIVER.replace(STEP, STEP + down))
    run(project, tmp_path / "run", ["discover"])
    (project / "down").touch()
    with pytest.raises(TrinityError, match=r"No episode could be played.*back end is down"):
        run(project, tmp_path / "run", EXPLORE)
    (project / "down").unlink()
    run(project, tmp_path / "run", EXPLORE)
    assert rows(tmp_path / "run", "SELECT count(*) FROM episodes WHERE outcome <> 'failed'") == [(10,)]


def test_a_reply_is_not_reused_for_another_request(server, tmp_path):
    moody = DRIVER.replace('f"Card #{tag}', "open('mood').read() + f\"Card #{tag}").replace("done=True", "done=False")
    moody = moody.replace("success=action == session.state", "success=False")
    project = write_project(tmp_path / "p", server.url, driver=moody, limits={"max_calls": 3, "concurrency": 1})
    (project / "mood").write_text("calm")
    with pytest.raises(LimitReached):
        run(project, tmp_path / "run", EXPLORE)
    (project / "mood").write_text("cross")
    before = len(server.requests)
    with pytest.raises(LimitReached):
        run(
            write_project(project, server.url, driver=moody, limits={"max_calls": 4, "concurrency": 1}),
            tmp_path / "run",
            EXPLORE,
        )
    [again] = server.requests[before:]
    assert again == json.loads(json.dumps(server.requests[0]).replace("calm", "cross"))


def test_a_task_that_does_not_replay_starts_an_interrupted_episode_as_a_new_attempt(server, tmp_path):
    live = DRIVER.replace("{tag}", "{random.random()}").replace("done=True", "done=False")
    live = live.replace("success=action == session.state", "success=False")
    tasks = [TASKS[0] | {"replayable": False, "action_budget": 2, "concurrency": 1}]
    with pytest.raises(LimitReached):
        run(
            write_project(tmp_path / "p", server.url, driver=live, tasks=tasks, limits={"max_calls": 3}),
            tmp_path / "run",
        )
    run(write_project(tmp_path / "p", server.url, driver=live, tasks=tasks), tmp_path / "run")
    assert rows(tmp_path / "run", "SELECT count(*) FROM calls WHERE stage = 'explore'") == [(5 * 2 + 1,)]
    assert trinity("verify", tmp_path / "run", "--replay").returncode == 0


def test_the_key_reaches_no_file_of_the_run(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    server.policy = failing(first(1), Refusal(500, "sk-very-secret is overused"))
    run(write_project(tmp_path / "p", server.url, model={"api_key_env": "MY_KEY"}), tmp_path / "run", EXPLORE)
    stored = rows(tmp_path / "run", "SELECT payload FROM events UNION ALL SELECT data::VARCHAR FROM artifacts")
    assert "[key] is overused" in str(stored) and "sk-very-secret" not in str(stored)

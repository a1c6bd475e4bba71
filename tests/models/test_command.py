import asyncio
import json
import sys
from pathlib import Path

import pytest

from tests.support.projects import COUNTDOWN, TASKS, rows, run, write_project
from trinity.config.model import ModelConfig
from trinity.core.errors import BadInput, LimitReached, TrinityError
from trinity.core.messages import Message
from trinity.core.model import ProviderError, Request
from trinity.models.providers import open_model
from trinity.reports.metrics import measure

PNG = b"\x89PNG\r\n\x1a\n\xfb\xff"
REQUEST = Request(
    system="Be brief.",
    messages=(Message(role="user", text="$(touch x); {{ 1 + 1 }}", images=(PNG,)),),
    reply_schema={"type": "object"},
    max_tokens=9,
    address="explore/ask=1",
)


def program(code, **settings):
    return {"provider": "command", "command": [sys.executable, "-c", f"import json, os, sys\n{code}"], **settings}


def ask(folder, code, **settings):
    return asyncio.run(open_model(ModelConfig(**program(code, **settings)), folder).complete(REQUEST))


def test_a_program_reads_the_request_and_answers_with_its_usage(tmp_path):
    reply = ask(tmp_path, 'print(json.dumps({"text": input(), "usage": {"input_tokens": 3, "output_tokens": 4}}))')
    image = {"media_type": "image/png", "base64": "iVBORw0KGgr7/w=="}
    assert json.loads(reply.text) == {
        "version": 1,
        "id": "explore/ask=1",
        "system": "Be brief.",
        "messages": [{"role": "user", "text": "$(touch x); {{ 1 + 1 }}", "images": [image]}],
        "schema": {"type": "object"},
        "max_tokens": 9,
    }
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (3, 4)


def test_a_plain_program_reads_text_and_finds_its_images_in_files(tmp_path):
    code = "text = sys.stdin.read()\nprint(text, open(text.split('Image 1: ')[1].split()[0], 'rb').read(), os.getcwd())"
    text = ask(tmp_path, code, plain=True).text
    assert all(part in text for part in ("Be brief.", "{{ 1 + 1 }}", '{"type": "object"}', repr(PNG), str(tmp_path)))


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("print('hello')", "did not print one reply"),
        ("print('{}')", 'either "text" or "action"'),
        ("print('[' * 100_000)", "nested more than"),
        ("sys.exit('bad key ' + os.environ['MY_KEY'])", r"status 1: bad key \[MY_KEY\]"),
        ("import time\nwhile True: print('x' * 10**6); time.sleep(0.01)", "more than 4,000,000 bytes"),
    ],
    ids=["prose", "empty", "deep", "exit", "flood"],
)
def test_a_failing_program_is_named_and_may_be_tried_again(tmp_path, monkeypatch, code, problem):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    with pytest.raises(ProviderError, match=problem) as failure:
        ask(tmp_path, code)
    assert (failure.value.kind, failure.value.maybe_billed) == ("transient", True)


def test_a_program_that_hangs_is_ended(tmp_path):
    with pytest.raises(ProviderError, match="timeout_seconds = 3"):
        ask(
            tmp_path,
            "print(os.getpid(), file=open('pid', 'w'), flush=True); import time; time.sleep(99)",
            timeout_seconds=3,
        )
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


def test_a_missing_program_is_refused_before_the_run(tmp_path):
    project = write_project(tmp_path / "p", "", models={"own": {"provider": "command", "command": ["./agent"]}})
    with pytest.raises(BadInput, match="missing or not executable"):
        run(project, tmp_path / "run")


def test_a_mistyped_command_can_be_fixed_in_place_and_invalid_actions_are_warned_of(tmp_path):
    def project(code):
        return write_project(
            tmp_path / "p", "", tasks=TASKS[:1], exploration={"episodes": 1}, models={"own": program(code, retries=0)}
        )

    with pytest.raises(TrinityError, match=r"(?s)NameError.*asked as the actor"):
        run(project("typo"), tmp_path / "run", ["discover", "explore"])
    warnings = measure(
        [run(project("""print('{"action": "48"}')"""), tmp_path / "run", ["discover", "explore"])]
    ).warnings
    assert "The price of own is unknown" in warnings[0]
    assert any("no valid action in 1 of 1 episodes of sums: '48' is not of type" in text for text in warnings)


def test_a_whole_agent_acts_on_turns_and_its_state_survives_a_resume(tmp_path):
    agent = """
turn = json.load(sys.stdin)["turn"]
left = turn["state"] or int(turn["observation"]["text"][-2])
step = min(left, 2)
print(json.dumps({"action": turn["action_schema"]["enum"][step - 1], "state": left - step}))
"""
    tables = {"driver": COUNTDOWN, "tasks": [{"id": "down"}], "models": {"own": program(agent)}}
    with pytest.raises(LimitReached):
        run(write_project(tmp_path / "p", "", limits={"max_calls": 1}, **tables), tmp_path / "run")
    run(write_project(tmp_path / "p", "", **tables), tmp_path / "run", ["discover", "explore"])
    [(outcome, steps)] = rows(tmp_path / "run", "SELECT outcome, steps FROM episodes")
    assert outcome == "won" and steps > 1 and rows(tmp_path / "run", "SELECT count(*) FROM calls") == [(steps,)]

import asyncio
import json
import signal
import subprocess
import time

import pytest

from tests.support.commands import command, trinity
from tests.support.projects import COUNTDOWN, rows, write_project
from trinity.config.model import ModelConfig
from trinity.core.errors import BadInput
from trinity.core.messages import Message
from trinity.core.model import Request
from trinity.core.schemas import object_of
from trinity.models.mailbox import MailboxModel
from trinity.models.providers import open_model

PNG = b"\x89PNG\r\n\x1a\n"
REQUEST = Request(
    system="Be brief.",
    messages=(Message(role="user", text="Name it.", images=(PNG,)),),
    reply_schema=object_of(name={"type": "string"}),
    max_tokens=9,
    address="train/ask=1",
)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("trinity.models.mailbox._POLL_SECONDS", 0.02)


def reply_file(request):
    return request.with_name(request.name.split(".")[0] + ".reply.txt")


def answer(folder, *versions):
    """Saves each version of the reply once the one before has been refused. Gives the reply, and what was said."""
    said = []

    async def go():
        call = asyncio.create_task(MailboxModel(folder, said.append).complete(REQUEST))
        for number, version in enumerate(versions, 1):
            while len(said) < number:
                await asyncio.sleep(0.01)
            reply_file(next(folder.glob("*.request.md"))).write_bytes(version)
        return await call

    return asyncio.run(asyncio.wait_for(go(), 60)), said


def test_a_request_is_a_file_for_people_and_one_for_programs(tmp_path):
    reply, said = answer(tmp_path, b'{"name": "x"}')
    [text], [data] = tmp_path.glob("train-*.request.md"), tmp_path.glob("train-*.request.json")
    assert (reply.text, reply.usage, said) == ('{"name": "x"}', None, [f"Waiting for {reply_file(text)}"])
    assert json.loads(data.read_text())["schema"] == REQUEST.reply_schema
    assert (tmp_path / text.read_text().split("Image 1: ")[1].split()[0]).read_bytes() == PNG


def test_a_half_written_or_mistyped_reply_is_pointed_out_and_not_spent(tmp_path):
    reply, said = answer(tmp_path, b'{"name": "', b'{"name": 3}', b"\xff", b"x" * 1_000_001, b'{"name": "x"}')
    reasons = ["no JSON object", "not of type 'string'", "not UTF-8", "larger than the limit"]
    assert all(reason in text for reason, text in zip(reasons, said[1:], strict=True))
    assert reply.text == '{"name": "x"}' and not list(tmp_path.glob("*.problem.txt"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_reply_may_come_from_any_editor_and_in_a_code_fence(tmp_path, encoding):
    reply, _ = answer(tmp_path, '```json\r\n{"name": "é"}\r\n```\r\n'.encode(encoding))
    assert reply.read(REQUEST.reply_schema) == {"name": "é"}


def test_a_request_can_be_refused(tmp_path):
    assert answer(tmp_path, b"Refuse\n")[0].stop == "refusal"


def test_a_file_cannot_be_a_mailbox(tmp_path):
    (tmp_path / "post").touch()
    with pytest.raises(BadInput, match="is not a folder"):
        open_model(ModelConfig(provider="mailbox", folder="post"), tmp_path)


def test_a_run_waits_and_survives_a_kill_and_an_interrupt_with_one_call_for_each_request(tmp_path):
    one_step = {"driver": COUNTDOWN, "tasks": [{"id": "down", "action_budget": 1}]}
    project = write_project(tmp_path / "p", "", models={"me": {"provider": "mailbox", "folder": "post"}}, **one_step)
    explore, log = command("explore", project, "--out", tmp_path / "run"), tmp_path / "log"
    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        with log.open("w") as file, subprocess.Popen(explore, stderr=file) as process:
            while "Waiting for" not in log.read_text() and process.poll() is None:
                time.sleep(0.1)
            process.send_signal(number)
            assert process.wait(60) == status
    [request] = project.glob("post/*.request.md")
    reply_file(request).write_text('{"answer": "minus 2"}')
    assert trinity("explore", project, "--out", tmp_path / "run").returncode == 0
    assert rows(tmp_path / "run", "SELECT attempt, outcome, reply FROM calls") == [
        (1, "replied", '{"answer": "minus 2"}')
    ]

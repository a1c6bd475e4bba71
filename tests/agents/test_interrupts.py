"""Ctrl-C goes to the whole process group, and so kills the agent's tools. That is nobody's loss."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.support.plain_agents import careful_model

SCRIPT = """
import json, os, pathlib, signal, subprocess, sys, threading, trinity
from tests.support.plain_agents import CAREFUL, plain, proposing, questions

def agent(case, llm):
    answer = plain(case, llm)
    if "test" not in case["q"]:
        return answer
    if answer == "no" and os.path.exists("slow"):
        tool = subprocess.Popen(["sleep", "60"])
        pathlib.Path(f"busy-{tool.pid}").touch()
        if tool.wait():
            return "the tool failed" if sys.argv[2] == "hides" else 1 / 0
    return "yes"

def train(model):
    cases = [case | {"split": part} for part in ("train", "test") for case in questions(6, part)]
    arguments = {"propose": proposing(system_prompt=CAREFUL), "settings": {"task": {"split": "split"}}}
    return trinity.optimize(agent, cases, model=model, max_episodes=12, **arguments)

if __name__ == "__main__" and sys.argv[3] == "main":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    train(json.loads(sys.argv[1]))
elif __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: None)
    (thread := threading.Thread(target=train, args=[json.loads(sys.argv[1])])).start()
    thread.join()
"""


@pytest.mark.parametrize(("error", "thread"), [("raises", "main"), ("hides", "main"), ("hides", "another")])
def test_an_episode_whose_tool_ctrl_c_killed_is_played_again(shop, tmp_path, monkeypatch, error, thread):
    def policy(body):
        if "test 0" in json.dumps(body) and careful_model(body) == "yes":
            released.wait(60)  # A call in flight, which the run waits for while the tools die.
        return careful_model(body)

    released, shop.policy = threading.Event(), policy
    (tmp_path / "slow").touch()
    model = shop.table(usd_per_mtok={"input": 0, "output": 0})
    command = [sys.executable, "-c", SCRIPT, json.dumps(model), error, thread]
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}}
    with subprocess.Popen(command, **where, start_new_session=True) as first:
        while len([*tmp_path.glob("busy-*")]) < 6 and first.poll() is None:
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGINT)
        time.sleep(1)
        released.set()
    (tmp_path / "slow").unlink()
    monkeypatch.chdir(tmp_path)
    exec(SCRIPT, script := {"__name__": "again"})
    assert script["train"](model).base == 1

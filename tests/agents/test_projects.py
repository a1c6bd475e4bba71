"""`driver = "agent"` in a project, and `trinity proxy`."""

import json
import os
import shutil
import subprocess

import httpx2
import pytest

import trinity
from tests.support import projects
from tests.support import shop_agents as agents
from tests.support.projects import rows, run, write_project
from tests.support.shop_model import CASES, RULE
from trinity.adapters.builtin.cases import read_cases
from trinity.cli.servers import serve_export
from trinity.core.errors import BadInput, TrinityError
from trinity.core.progress import Progress
from trinity.ledger.run import verified
from trinity.reports.metrics import measure
from trinity.stages.pipeline.replay import replay

OWN = f"""
import json, os, random, time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

def ask(text):
    time.sleep(random.SystemRandom().random() / 20)
    body = json.dumps({{"messages": [{{"role": "user", "content": text}}]}}).encode()
    key = {{"x-api-key": os.environ["OPENAI_API_KEY"]}}
    return json.load(urlopen(Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)))

def fans_out(case, llm):
    assert not any("sk-real" in value for value in os.environ.values())
    return str([*ThreadPoolExecutor().map(ask, [case["question"], "costs 1", "costs 2"])][1]["choices"][0]["message"])

def has_the_fee(case, output):
    return "'8'" in output

def dies(case, llm):
    os._exit(3)

def propose(harness, episodes):
    return harness.model_copy(update={{"system_prompt": "{RULE}"}})
"""


@pytest.fixture
def agent_project(shop, tmp_path):
    def write(**options):
        task = {"id": "shop", "driver": "agent", "options": {"cases": "cases.jsonl"} | options, "action_budget": 5}
        training = {"max_episodes": 16, "proposer": "./own.py:propose"}
        tables = {"training": training, "limits": {"concurrency": 2}, "evaluation": {"instances": 8}}
        folder = write_project(tmp_path / "project", shop.url, tasks=[task], **tables)
        (folder / "cases.jsonl").write_text("\n".join(map(json.dumps, CASES)))
        (folder / "agent.js").write_text(agents.NODE)
        (folder / "own.py").write_text(OWN)
        return folder

    return write


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_a_node_script_is_improved_and_then_served_by_the_proxy(agent_project, tmp_path):
    project, key = agent_project(command=["node", "agent.js"]), "a-key-of-enough-length"
    assert "agent is better" in projects.trinity("run", project, "--out", tmp_path / "run").stdout
    assert projects.trinity("export", tmp_path / "run", "--out", tmp_path / "export").returncode == 0
    command = projects.command("proxy", tmp_path / "export", "--project", project, "--port", 0)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"TRINITY_PROXY_KEY": key}
    ) as proxy:
        try:
            url = proxy.stdout.readline().split()[-1]
            variables = os.environ | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": key}
            case = json.dumps(CASES[0]).encode()
            output = subprocess.check_output(["node", project / "agent.js"], input=case, env=variables)
            assert httpx2.post(f"{url}/chat/completions", json={}).status_code == 401
        finally:
            proxy.terminate()
    assert (output.decode().strip(), proxy.returncode) == (CASES[0]["answer"], 0)


def test_the_proxy_needs_a_key_beyond_loopback_and_a_named_model(exporting):
    open_to_all, unnamed = (projects.trinity("proxy", exporting(), *more) for more in (["--host", "0.0.0.0"], []))
    assert open_to_all.returncode == 2 and "set the variable TRINITY_PROXY_KEY" in open_to_all.stderr
    assert unnamed.returncode == 2 and "was tested with m, and not with" in unnamed.stderr


@pytest.mark.parametrize(("model", "warned"), [("m", False), ("stronger", True)])
def test_loading_an_export_for_another_model_logs_a_warning(exporting, shop, caplog, model, warned):
    trinity.load(exporting(), shop.table() | {"model": model}).close()
    assert ("was tested with m, and not with" in caplog.text) == warned


def test_an_agent_with_calls_in_any_order_sees_no_real_key_and_replays(agent_project, shop, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-real-key-123")
    monkeypatch.setenv("A_COPY", "Bearer sk-real-key-123")
    out = run(agent_project(function="./own.py:fans_out", score="./own.py:has_the_fee"), tmp_path / "run")
    assert measure([out]).overall.gain == 1 and rows(out, "SELECT DISTINCT calls FROM episodes") == [(3,)]
    paid = len(shop.requests)
    projects.LOOP.run(replay(verified(out), Progress()))
    assert len(shop.requests) == paid


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": "./own.py:dies"}, "the agent crashed: its process died"),
        ({"command": ["sh", "-c", "echo no module >&2; exit 4"]}, "ended with status 4: no module"),
        ({"command": ["no-such-program"]}, "there is no program"),
        ({"function": "./own.py"}, "must name a function"),
        ({}, "name either function"),
    ],
)
def test_an_agent_that_cannot_work_stops_the_run_and_says_why(agent_project, tmp_path, options, message):
    with pytest.raises(TrinityError, match=message):
        run(agent_project(**options), tmp_path / "run")


@pytest.mark.parametrize(
    "text", ["Unit_Id,note\n7,\n", "\ufeff\nUnit_Id; note;\r\n7\r\n;;\r\n", 'Unit_Id\tnote\n"7"\t""']
)
def test_cases_keep_their_names_and_empty_cells_however_the_table_was_saved(tmp_path, text):
    (tmp_path / "cases.csv").write_text(text)
    assert read_cases(tmp_path / "cases.csv") == [{"Unit_Id": "7", "note": ""}]


def test_the_proxy_refuses_to_be_its_own_model(exporting, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:4300/v1")
    with pytest.raises(BadInput, match="this proxy's own"):
        serve_export(exporting(), None, "openai:m", None, "127.0.0.1", 4300)

"""Agents whose episodes share a client, or a cache of replies."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx2
import openai
import pytest

from tests.support.plain_agents import CAREFUL, plain, questions
from tests.support.projects import rows, run, write_project
from trinity.adapters.builtin.agent import OwnAgent
from trinity.core.driver import ModelAccess
from trinity.core.errors import TrinityError
from trinity.harness.module import Harness


def ask(client, text):
    return client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])


def asked(episodes):
    return [[step.observation.text for step in episode.steps] for episode in episodes]


@pytest.mark.parametrize("in_a_pool", [False, True])
def test_one_client_serves_episodes_side_by_side(batch, shop, in_a_pool):
    client, all_pointed = openai.OpenAI(base_url=shop.url, api_key="real"), threading.Barrier(4, timeout=60)

    def agent(case, llm):
        client.base_url, client.api_key = llm.base_url, llm.api_key
        all_pointed.wait()
        pool.submit(ask, client, case["q"]).result() if in_a_pool else ask(client, case["q"])

    with client, ThreadPoolExecutor(2) as pool:
        assert asked(batch(agent, 8, limits={"concurrency": 4})) == [[each["q"]] for each in questions(8)]


def test_async_clients_kept_from_the_first_episode_keep_their_roles_and_others_are_left_alone(batch, shop):
    kept = []

    async def agent(case, llm):
        if not kept:
            kept.extend([llm, llm.environment, SimpleNamespace(base_url=shop.url, api_key="real")])
        async with httpx2.AsyncClient(verify=False) as http:
            for each in kept:
                await ask(openai.AsyncOpenAI(base_url=each.base_url, api_key=each.api_key, http_client=http), case["q"])

    episodes = batch(agent, 4, limits={"concurrency": 2})
    assert asked(episodes) == [[each["q"]] for each in questions(4)]
    assert [each.environment_calls for each in episodes] == [1] * 4
    assert sum(headers.get("authorization") == "Bearer real" for headers in shop.headers) == 4


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_kept_client_that_cannot_be_redirected_stops_the_run(batch, concurrency):
    kept, together = [], threading.Barrier(concurrency, timeout=60)

    def agent(case, llm):
        kept.append(llm)
        together.wait()
        try:
            return plain(case, kept[0])
        finally:
            together.wait()

    with pytest.raises(TrinityError, match=r"address of another episode.*Make the client inside the agent"):
        batch(agent, 2, limits={"concurrency": concurrency})


AT_IMPORT = """
import os, threading, httpx2

key = {"x-api-key": os.environ["ANTHROPIC_API_KEY"]}
client = httpx2.Client(base_url=os.environ["ANTHROPIC_BASE_URL"], headers=key, verify=False)

def agent(case, llm):
    body = {"model": "any", "max_tokens": 9, "messages": [{"role": "user", "content": case["q"]}]}
    (thread := threading.Thread(target=lambda: client.post("/v1/messages", json=body))).start()
    thread.join()
"""


def test_a_projects_function_may_make_its_client_from_the_variables_at_import(shop, tmp_path):
    task = {"id": "t", "driver": "agent", "options": {"cases": "cases.json", "function": "./agent.py:agent"}}
    tables = {"exploration": {"episodes": 3}, "evaluation": {"instances": 2}, "limits": {"concurrency": 1}}
    project = write_project(tmp_path / "project", shop.url, tasks=[task], **tables)
    (project / "agent.py").write_text(AT_IMPORT)
    (project / "cases.json").write_text(json.dumps(questions(20)))
    out = run(project, tmp_path / "run", ["discover", "explore"])
    assert rows(out, "SELECT calls FROM episodes") == [(1,)] * 3


def test_a_frameworks_cache_is_off_during_a_run_and_on_again_after_it(monkeypatch):
    cache, seen = SimpleNamespace(enable_memory_cache=True, enable_disk_cache=False), []
    monkeypatch.setitem(sys.modules, "dspy", SimpleNamespace(cache=cache))
    driver = OwnAgent(lambda case, llm: seen.append(cache.enable_memory_cache), questions(1), None, None)
    for _ in range(2):
        driver.play(driver.reset({}), ModelAccess("http://127.0.0.1:0/v1", "unused", "m"))
    driver.shut_down()
    assert seen == [False, False] and vars(cache) == {"enable_memory_cache": True, "enable_disk_cache": False}


def test_any_other_cache_stops_the_run_and_a_case_that_needs_no_model_does_not(batch):
    cache, arms = {}, [Harness(), Harness(system_prompt=CAREFUL)]

    def cached(case, llm):
        return cache.get(case["q"]) or cache.setdefault(case["q"], plain(case, llm))

    def by_rule(case, llm):
        return "rule" if case["q"].endswith("0") else plain(case, llm)

    with pytest.raises(TrinityError, match="a cache of replies"):
        batch(cached, 1, arms, limits={"concurrency": 1})
    assert [each.fault for each in batch(by_rule, 2, arms, limits={"concurrency": 1})] == ["silent", None]

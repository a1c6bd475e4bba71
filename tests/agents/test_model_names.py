"""Which model answers each of an agent's names, and `llm.environment`."""

import asyncio
import json
import sys
from urllib.error import HTTPError

import pytest

import trinity
from tests.support.plain_agents import CAREFUL, chat, outputs, proposing, questions
from tests.support.projects import rows, run, write_project
from tests.support.server import Refusal
from tests.support.shop_model import ShopModel
from trinity.core.driver import ModelAccess
from trinity.core.errors import BadInput
from trinity.core.progress import Progress
from trinity.harness.export import read_export
from trinity.harness.module import Harness
from trinity.ledger.run import verified
from trinity.stages.pipeline.replay import replay


def asking(*names):
    return lambda case, llm: " ".join(chat(llm, "Answer.", f"{case['q']} {name}", model=name) for name in names)


@pytest.mark.parametrize(
    ("names", "answered"),
    [
        (["any", "any"], "m m"),
        (["mini", "m"], "mini m"),
        (["m", "mini"], "m mini"),
        (["mini", "own", "nano"], "mini m nano"),
    ],
)
def test_one_name_gets_the_actor_and_several_get_what_they_name_in_any_order(batch, names, answered):
    assert outputs(batch(asking(*names))) == [answered] * 4


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_second_name_that_only_the_last_case_shows_holds_for_all(batch, concurrency):
    def agent(case, llm):
        return asking(llm.model if case["q"].endswith("3") else "mini")(case, llm)

    assert outputs(batch(agent, limits={"concurrency": concurrency})) == ["mini", "mini", "mini", "m"]


def test_the_test_and_the_export_correct_a_name_that_exploration_took_for_the_only_one(train, shop):
    explored = []

    def agent(case, llm):
        explored.extend([case["q"]] * (len(explored) < 2))
        return asking(*["mini", llm.model][: 1 if case["q"] in explored else 2])(case, llm)

    result = train(agent, propose=lambda harness, _: None, max_episodes=2, settings={"exploration": {"episodes": 2}})
    models = "SELECT DISTINCT stage, model FROM calls WHERE stage IN ('explore', 'route') ORDER BY ALL"
    assert rows(result.run, models) == [("explore", "m"), ("route", "m"), ("route", "mini")]
    assert read_export(result.export("export")).tasks["agent"].actor_names == ("m",)


def test_a_name_finds_its_table_on_any_protocol_unless_it_is_the_only_name(batch, shop):
    with ShopModel(lambda body: f"claude:{body['model']}") as other:
        models = {"own": shop.table(), "cheap": other.table("anthropic", model="haiku")}
        assert outputs(batch(asking("cheap", "haiku", "m"), 1, models=models)) == ["claude:haiku claude:haiku m"]
        assert outputs(batch(asking("haiku"), 1, models=models)) == ["m"]


def test_several_names_without_the_actors_stop_the_run(batch):
    with pytest.raises(BadInput, match=r"asks for big, mini, and none of them is the actor, m\."):
        batch(asking("mini", "big"), 1)


def test_a_chosen_cap_refuses_a_named_model_whose_price_is_unknown(batch, shop):
    with pytest.raises(BadInput, match="calls mini, whose price is unknown"):
        batch(asking("m", "mini"), 1, limits={"max_usd": 1})
    assert [body["model"] for body in shop.requests] == ["m"]
    free = {"own": shop.table(usd_per_mtok={"input": 0, "output": 0})}
    assert outputs(batch(asking("m", "mini"), 1, limits={"max_usd": 1}, models=free)) == ["m mini"]


def test_an_actor_with_no_service_answers_every_name_and_the_run_says_so(batch):
    models = {"own": {"provider": "command", "plain": True, "command": ["echo", "same"]}}
    assert outputs(batch(asking("mini", "big"), 1, models=models)) == ["same same"]
    assert any("asks for big, mini, and the actor answers them all" in text for text in batch.heard.warnings)


def test_the_environment_is_not_harnessed_and_is_no_step_of_the_agent(batch, shop):
    def agent(case, llm):
        said = [chat(llm.environment, "Answer.", f"customer {turn}", model="any") for turn in range(4)]
        return f"{llm.environment.model} {said[0]} {chat(llm, 'Answer.', case['q'])}"

    tables = {"models": {"own": shop.table(), "user": shop.table(model="u")}}
    tables["roles"] = {"actor": "own", "environment": "user"}
    [episode] = batch(agent, 1, [Harness(system_prompt=CAREFUL)], **tables)
    assert outputs([episode]) == ["u u m"]
    assert (len(episode.steps), episode.calls, episode.cost, episode.tokens) == (1, 1, 1, 110)
    assert episode.environment_calls == 4
    assert [body["model"] for body in shop.requests if CAREFUL in json.dumps(body)] == ["m"]


def test_an_environment_that_fails_or_never_stops_is_no_loss_of_the_agent(batch, shop):
    def endless(case, llm):
        while True:
            chat(llm.environment, "Answer.", "customer")

    def refusing(body):
        if "customer" in json.dumps(body):
            raise Refusal(400, "too long")
        return "yes"

    [episode] = batch(endless, 1)
    assert not episode.scored and "llm.environment got more than 30 calls" in episode.reason
    shop.policy = refusing
    [episode] = batch(endless, 1)
    assert not episode.scored and "the environment model failed" in episode.reason


def test_each_model_is_priced_as_itself_and_production_routes_as_the_test_did(train, shop):
    def agent(case, llm):
        chat(llm.environment, "You play a customer.", case["q"])
        chat(llm, "Classify the ticket.", case["q"], model="cheap")
        return chat(llm, "Answer.", case["q"])

    models = {"cheap": shop.table(model="mini", usd_per_mtok={"input": 0.1, "output": 0})}
    result = train(agent, models=models, environment=shop.table(model="u"), propose=lambda harness, _: None)
    paid = "SELECT DISTINCT role, model, round(usd * 1e6) FROM calls WHERE stage = 'route' ORDER BY ALL"
    assert rows(result.run, paid) == [("actor", "m", 150), ("actor", "mini", 10), ("environment", "u", 150)]
    sent, export = len(shop.requests), result.export("export")
    assert train(agent, models=models, environment=shop.table(model="u"), propose=lambda harness, _: None) == result
    assert len(shop.requests) == sent

    with trinity.load(export, shop.table()) as trained, pytest.raises(BadInput, match="calls to cheap went to a table"):
        trained.serve()
    shop.policy = lambda body: body["model"]
    with trinity.load(export, shop.table(model="new"), models=models, environment=shop.table(model="u")) as trained:
        llm = trained.serve()
        assert asking("cheap", "m", llm.model, "nano")({"q": ""}, llm) == "mini new new nano"
        assert chat(llm.environment, "", "Hello.", model="any") == "u"
        with pytest.raises(HTTPError, match="401"):
            chat(ModelAccess(llm.environment.base_url, llm.api_key, "u"), "", "Hello.")


def test_an_agent_tested_with_one_name_keeps_the_actor_under_another_but_for_a_new_kind_of_call(train, shop):
    prompt = "You answer customers' questions about their parcels. Be brief."
    result = train(
        lambda case, llm: chat(llm, prompt, case["q"]), propose=proposing(system_prompt=f"{prompt} {CAREFUL}")
    )
    shop.policy = lambda body: f"{body['model']} {CAREFUL in str(body)}"
    with trinity.load(result.export("export"), shop.table()) as trained, trained.serve() as llm:
        assert chat(llm, prompt, "Hello.", model="renamed") == "m True"
        assert chat(llm, "Classify the ticket by its topic.", "Hello.", model="nano") == "nano False"


COMMAND = """
import json, os
from urllib.request import Request, urlopen

def ask(prefix, model):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": f"For {model}: {case}"}]}).encode()
    key = {"x-api-key": os.environ[f"{prefix}_API_KEY"]}
    urlopen(Request(os.environ[f"{prefix}_BASE_URL"] + "/chat/completions", body, key)).read()

case = input()
ask("TRINITY_ENVIRONMENT", os.environ["TRINITY_ENVIRONMENT_MODEL"])
ask("OPENAI", "mini")
ask("OPENAI", os.environ["TRINITY_AGENT_MODEL"])
"""


def test_a_command_finds_all_of_llm_in_variables_and_its_run_replays(shop, tmp_path):
    task = {"id": "t", "driver": "agent"} | {
        "sites": ["For m:"],
        "options": {"cases": "cases.json", "command": [sys.executable, "-S", "agent.py"]},
    }
    tables = {"exploration": {"episodes": 2}, "evaluation": {"instances": 2}, "limits": {"concurrency": 1}}
    project = write_project(tmp_path / "project", shop.url, tasks=[task], **tables)
    (project / "agent.py").write_text(COMMAND)
    (project / "cases.json").write_text(json.dumps(questions(12)))
    out = run(project, tmp_path / "run", ["discover", "explore"])
    assert rows(out, "SELECT DISTINCT calls FROM episodes") == [(2,)]
    assert (
        rows(out, "SELECT count(*) FROM calls WHERE role = 'environment' OR model = 'mini' GROUP BY role") == [(2,)] * 2
    )
    asyncio.run(replay(verified(out), Progress()))

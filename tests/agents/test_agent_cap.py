"""The cap in dollars around the user's own agent."""

import json
import re
from urllib.request import Request, urlopen

import pytest

import trinity
from tests.support.projects import rows
from tests.support.server import Raw, Refusal, completion, follower, schema_of
from trinity.core.errors import LimitReached, Outage
from trinity.reports.metrics import measure

CASES = [
    {"question": f"Say yes to {word}.", "answer": "yes"}
    for word in ["tea", "rain", "maps", "jazz", "owls", "snow", "figs", "kites"]
]
PRICE = {"input": 1, "output": 10}


def post(llm, path, **body):
    headers = {"authorization": f"Bearer {llm.api_key}", "content-type": "application/json"}
    with urlopen(Request(llm.base_url + path, json.dumps({"model": llm.model} | body).encode(), headers)) as reply:
        return json.load(reply)


def asking(**fields):
    def agent(case, llm):
        messages = [{"role": "user", "content": case["question"]}]
        return post(llm, "/chat/completions", messages=messages, **fields)["choices"][0]["message"]["content"]

    return agent


@pytest.fixture
def optimize(server, tmp_path, monkeypatch):
    """The actor needs `needs` tokens to say yes, and `bills` holds what it charged."""

    def policy(body):
        if schema_of(body):
            return follower(body)
        call.check(body)
        made = min(call.needs, body.get("max_tokens") or body.get("max_completion_tokens") or call.needs)
        call.bills.append((100 + 10 * made) / 1e6)
        reply = json.loads(completion("yes") if made == call.needs else completion("ye", "length"))
        raise Raw(json.dumps(reply | {"usage": {"prompt_tokens": 100, "completion_tokens": made} | call.usage}))

    def call(agent=None, model=None, **arguments):
        table = {"provider": "openai", "model": "m", "base_url": server.url, "usd_per_mtok": PRICE}
        return trinity.optimize(
            agent or asking(),
            CASES,
            model=table | (model or {}),
            author=table | {"model": "author", "usd_per_mtok": {"input": 0, "output": 0}},
            max_episodes=6,
            propose=lambda harness, episodes: None,
            settings={"exploration": {"episodes": 2}, "training": {"world_attempts": 0}},
            **arguments,
        )

    monkeypatch.chdir(tmp_path)
    server.policy, call.needs, call.bills, call.usage, call.check = policy, 10, [], {}, lambda body: None
    return call


def losses(run):
    return rows(run, "SELECT reason FROM episodes WHERE outcome <> 'won'")


def test_an_agent_with_no_limit_works_under_a_small_cap_and_is_told_of_the_added_one(optimize, server, capsys):
    assert optimize(max_usd=0.02).base == 1
    assert all(body["max_tokens"] * 10 / 1e6 < 0.02 for body in server.requests if body["model"] == "m")
    assert "the cap in dollars adds one" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [{"max_usd": "unlimited"}, {"model": {"context_tokens": 8000}}])
def test_a_request_stays_as_it_is_if_the_cap_needs_no_limit(optimize, server, arguments):
    assert optimize(**arguments).base == 1
    assert {(*sorted(body),) for body in server.requests if body["model"] == "m"} == {("messages", "model")}


def test_a_reply_that_outgrows_the_added_limit_stops_the_run_under_its_cap_and_is_no_loss(optimize, tmp_path):
    optimize.needs = 30_000
    with pytest.raises(LimitReached, match="sets no limit on tokens, and its reply needs more"):
        optimize(max_usd=0.25)
    assert sum(optimize.bills) <= 0.25 and losses(tmp_path / "run") == []
    result = optimize(max_usd=20)
    assert result.base == 1 and measure([result.run]).monetary_cost == pytest.approx(sum(optimize.bills))


@pytest.mark.parametrize(
    "refusal", ["Use 'max_completion_tokens' instead.", "max_tokens is too large: this model supports at most 4096"]
)
def test_a_server_that_wants_the_added_limit_otherwise_causes_no_loss(optimize, refusal):
    def check(body):
        if "max_tokens" in body:
            refused.append(body)
            raise Refusal(400, refusal)

    optimize.check, refused = check, []
    assert optimize().base == 1 and refused


def test_a_server_that_takes_no_limit_stops_the_run(optimize, tmp_path):
    def check(_):
        raise Refusal(400, "Unknown field: max_tokens")

    optimize.check = check
    with pytest.raises(Outage, match="the cap in dollars needs a limit"):
        optimize()
    assert losses(tmp_path / "run") == []


def test_a_call_with_no_bound_stops_the_run_unsent_and_goes_on_with_no_cap(optimize, tmp_path):
    agent = asking(web_search_options={})
    with pytest.raises(LimitReached, match=r'no bound: the request has the field web_search_options.*"unlimited"'):
        optimize(agent)
    assert optimize.bills == [] and losses(tmp_path / "run") == []
    result = optimize(agent, max_usd="unlimited")
    assert result.base == 1 and not any("reserved" in text for text in measure([result.run]).warnings)


def test_stored_history_is_bounded_by_the_reply_that_it_names_and_an_unshown_fee_is_admitted(optimize, server):
    def agent(case, llm):
        first = post(llm, "/responses", input=case["question"], max_output_tokens=20)
        post(llm, "/responses", input="Sure?", max_output_tokens=20, previous_response_id=first["id"])
        return "yes"

    def policy(body):
        if "input" not in body:
            return follower(body)
        usage = {"input_tokens": 900 * (1 + ("previous_response_id" in body)), "output_tokens": 10}
        output = [{"type": "code_interpreter_call"}, {"type": "message", "role": "assistant", "content": "yes"}]
        raise Raw(json.dumps({"id": f"resp {body['input']}", "output": output, "usage": usage}))

    server.policy = policy
    metrics = measure([run := optimize(agent).run])
    assert rows(run, "SELECT count(*) FROM calls WHERE usd > reserved_usd") == [(0,)]
    assert not metrics.accounting_complete and any("fees of code_interpreter" in text for text in metrics.warnings)


def test_a_priced_run_names_its_default_cap_and_its_cost_early_and_resumes_from_that_cap(optimize, capsys):
    optimize.needs, agent = 200_000, asking(max_tokens=200_000)
    with pytest.raises(LimitReached, match=r"the default limits.max_usd of \$10"):
        optimize(agent)
    said = capsys.readouterr().err
    assert sum(optimize.bills) <= 10 and said.index("The cap is $10 by default") < said.index("explore")
    low, high = map(
        float, re.search(r"the sealed test: \$([\d.]+) to \$([\d.]+\d)", said.partition("train 0")[0]).groups()
    )
    result = optimize(agent, max_usd=100)
    assert low / 2 <= sum(optimize.bills) <= high
    assert measure([result.run]).monetary_cost == pytest.approx(sum(optimize.bills))


@pytest.mark.parametrize("price", [None, {"input": 0, "output": 0}])
def test_the_default_cap_leaves_a_free_or_unpriced_model_alone(optimize, server, capsys, price):
    assert optimize(asking(web_search_options={}), {"usd_per_mtok": price}).base == 1
    assert not any("max_tokens" in body for body in server.requests if body["model"] == "m")
    said = capsys.readouterr().err
    assert re.findall(r"\w+ cap\b", said) == ["No cap"] * (price is None)
    assert ("No cap holds models.actor" in said.partition("explore")[0]) == (price is None)


def test_an_unlisted_model_that_states_its_cost_is_held_to_the_default_cap(optimize, tmp_path):
    optimize.usage = {"cost": 3}
    with pytest.raises(LimitReached, match="max_usd"):
        optimize(model={"usd_per_mtok": None})
    assert measure([tmp_path / "run"]).monetary_cost == 3 * len(optimize.bills) <= 10

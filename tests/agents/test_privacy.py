"""Customers' data and keys go no further than they must, and the agent meets no invented customer."""

import json
from pathlib import Path

import pytest

import trinity
from tests.support.plain_agents import CAREFUL, careful_model, chat, module, plain, proposing, questions
from tests.support.reader import Reader, move
from trinity.core.errors import BadInput
from trinity.stages.train import world_choice

CARDS = [{"q": f"Please refund me. My card is 4000-1234-5678-{n:04}", "answer": "yes"} for n in range(60)]
SHOWS_EXAMPLES = module(
    "advise",
    "'Think carefully: ' + str(inputs['examples'](inputs['observation']['text']))",
    ["observation", "examples"],
)


def stored(folder):
    return b"".join(file.read_bytes() for file in Path(folder).rglob("*") if file.is_file())


@pytest.fixture
def author(server):
    """The arguments that name an author, which looks at the failures and proposes nothing."""
    server.policy = Reader(move(action="stop"))
    return {"propose": None, "author": {"provider": "openai", "model": "a", "base_url": server.url}}


@pytest.mark.parametrize("allowed", [False, True])
def test_cases_reach_the_export_and_other_requests_only_as_allowed_examples(train, shop, allowed):
    shop.policy = lambda body: "yes" if "0 " in body["messages"][-1]["content"][-2:] + " " else careful_model(body)
    arguments = {"examples": True} if allowed else {}
    result = train(cases=CARDS, propose=proposing(modules=[SHOWS_EXAMPLES]), max_episodes=60, **arguments)
    with trinity.load(result.export("export"), shop.table()) as trained, trained.serve() as llm:
        plain({"q": "I am new here. Please refund me."}, llm)
    assert (b"4000-1234" in stored("export"), "4000-1234" in json.dumps(shop.requests[-1])) == (allowed, allowed)
    assert ("examples=True" in str(result)) != allowed
    if allowed:
        with pytest.raises(BadInput, match="that export holds cases"):
            train(cases=CARDS, out="two", settings={"training": {"start_from": "export"}})


@pytest.mark.parametrize("quote", [str, lambda text: text.split()[-1], lambda text: text.split()[-1].replace("-", "")])
def test_a_change_that_quotes_one_private_case_is_rejected(train, quote):
    def propose(harness, episodes):
        example = quote(episodes[0]["instance"]["q"])
        return harness.model_copy(update={"system_prompt": f"Think carefully, as about {example}"})

    regulars = [{"q": f"Ticket {number}: {CARDS[number % 2]['q']}", "answer": "yes"} for number in range(40)]
    assert train(cases=regulars, propose=propose).harness.is_bare


def test_the_report_suggests_examples_only_where_a_similar_case_gives_the_answer(train):
    topics = {"lost": "my card is lost", "fee": "why this fee", "pin": "forgot the pin"}
    similar = [{"q": f"{text} {n}", "answer": label} for label, text in topics.items() for n in range(20)]
    assert "most similar other one has the same answer" in str(train(cases=similar, score=lambda c, o: c["q"] < "g"))
    unrelated = [case | {"answer": str(n)} for n, case in enumerate(similar)]
    assert "examples" not in str(train(cases=unrelated, score=lambda c, o: c["q"] < "g", out="two")).replace(
        "test_", ""
    )


def test_logs_stay_out_of_the_export_and_those_of_sealed_cases_from_the_author(train, server, author):
    turns = [[{"role": "user", "content": case["q"]}, {"role": "assistant", "content": "LOGGED"}] for case in CARDS]
    Path("logs.jsonl").write_text("\n".join(json.dumps({"messages": each, "success": False}) for each in turns))
    result = train(cases=CARDS, settings={"task": {"logs": "logs.jsonl"}}, **author)
    sealed = json.loads((result.run / "discover/handoff.json").read_text())["pools"]["agent"]["test"]
    sent = json.dumps(server.requests)
    assert "LOGGED" in sent and not any(case["instance"]["q"] in sent for case in sealed)
    assert b"4000-1234" not in stored(result.export("export"))


def test_the_author_gets_only_the_fields_that_the_model_or_the_scorer_read(train, server, author):
    cases = [case | {"ssn": "SSN-1", "customer": {"tier": "GOLD", "born": "BORN-1"}} for case in questions()]

    def agent(case, llm):
        assert case["ssn"]
        return plain(case, llm)

    train(agent, cases, score=lambda case, output: output == case["customer"]["tier"], **author)
    sent = json.dumps(server.requests)
    assert [word in sent for word in ("question ", "GOLD", "SSN-1", "BORN-1")] == [True, True, False, False]


def test_a_key_in_an_agents_message_is_not_stored_exported_or_shown(train, shop, server, author, monkeypatch):
    keys = {"OPENAI_API_KEY": "sk-made-up-for-a-test-0123456789", "STRIPE_SECRET_KEY": "sk-also-made-up-9876543210"}
    for variable, key in keys.items():
        monkeypatch.setenv(variable, key)
    both = " and ".join(keys.values())
    shop.policy = lambda body: f"You said {both}"

    def agent(case, llm):
        return chat(llm, f"Answer with {both}.", f"{case['q']}\nSettings: {both}")

    train(agent, **author).export("export")
    sent = json.dumps(server.requests)
    for variable, key in keys.items():
        assert key.encode() not in stored(".") and key not in sent and f"[{variable}]" in sent
    paid = len(shop.requests)
    train(agent, **author)
    assert len(shop.requests) == paid


def test_a_module_is_not_shown_a_key_that_the_model_is_sent(serve, shop, monkeypatch):
    monkeypatch.setenv("STRIPE_SECRET_KEY", key := "sk-made-up-for-a-test-0123456789")
    plain({"q": f"Use {key}"}, serve(modules=[module("advise", "inputs['observation']['text'][::-1]")]))
    assert shop.requests[0]["messages"][-1]["content"] == f"Use {key}\nNote: {'Use [STRIPE_SECRET_KEY]'[::-1]}\n"


@pytest.mark.parametrize(("training", "asked"), [({}, False), ({"worlds": "cases"}, True)])
def test_cases_are_invented_for_an_own_agent_only_when_asked_for(train, server, author, monkeypatch, training, asked):
    # A world is then due: no loss is left, and its tokens are no objection.
    server.policy = Reader(move(system_prompt=CAREFUL))
    monkeypatch.setattr(world_choice, "_TEXT_SHARE", 1000)
    cases = questions(topic="a question about the account")
    train(cases=cases, max_episodes=80, settings={"training": training}, **author)
    assert any('"idea"' in json.dumps(body.get("response_format")) for body in server.requests) == asked

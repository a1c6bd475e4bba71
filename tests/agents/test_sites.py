"""Finding an agent's call sites, choosing those to train, and keeping a harness to them."""

import json
from urllib.request import Request, urlopen

import pytest

import trinity
from tests.support.plain_agents import chat, module, questions
from trinity.config.task import Task
from trinity.core.data import digest
from trinity.core.errors import BadInput
from trinity.harness.module import Harness, Site, harness_of, parts_of, patched
from trinity.harness.sites import Call, site_of
from trinity.harness.templates import Template
from trinity.ledger.records.episodes import Episode
from trinity.reports.page import page_of
from trinity.stages.site_finding import sites_of

SUPPORT = "You are Acme's support agent. Follow the refund policy."
NAMES = ["Ann", "Bob", "Cleo", "Dara", "Emil"]
RULES = "Be brief. Never name a price above the list. Say deal when you agree. Stay polite at all times."


def step(system, seen, reply, model="m", tools=(), first=None, chained=False):
    first = first or seen
    call = Call(
        model=model, tools=tools, opening="" if system else first, conversation=digest(first)[:8], chained=chained
    )
    observation = {"text": seen, "images": (), "data": None}
    return {
        "observation": observation,
        "action_schema": {},
        "decision": {"action": reply},
        "system": system,
        "call": call,
    }


def found(play, texts=None):
    """The sites of an agent. `play(name)` returns its steps on one case, and then its output."""
    episodes = []
    for name in NAMES:
        *steps, output = play(name)
        fields = {"address": name, "task": "t", "pool": "practice", "harness": "bare", "outcome": "lost", "reason": ""}
        last = {"text": f"The agent returned: {output}", "images": (), "data": None}
        episodes.append(Episode(case={"id": name, "instance": {}}, steps=steps, last=last, **fields))
    return sites_of(Task(id="t", driver="agent", sites=texts), episodes, "m")


def triage(name):
    return step("Classify the ticket.", name, "billing", "mini"), step(SUPPORT, name, f"Dear {name}"), f"Dear {name}"


def customer_speaks_last(name):
    user = f"You play a customer. You are {name}."
    return step(user, "Hi", "ok"), step(SUPPORT, "ok", "ok"), step(user, "ok", "ok"), "ok"


def tools_then_summary(name):
    call = {"tool": "find", "arguments": {}}
    first = step(SUPPORT, name, call, tools=("find", "refund"))
    return (
        first,
        step(SUPPORT, "found", "done", tools=("find", "refund"), first=name),
        step("Sum up.", "done", "x"),
        "x",
    )


def structured_triage(name):
    label = step("Classify the ticket.", name, {"tool": "label", "arguments": {"kind": "billing"}}, tools=("label",))
    return label, step(SUPPORT, name, f"Dear {name}"), f"Dear {name}"


def sub_agent(name):
    inner = step("Search the files.", f"Find {name}", "in a.txt", tools=("grep", "read"))
    return inner, step(SUPPORT, name, f"Dear {name}", tools=("delegate", "refund")), f"Dear {name}"


def judge_quotes_the_prompt(name):
    return step(SUPPORT, name, "Dear you"), step(f"Did it keep to this? {SUPPORT}", "Dear you", "It did"), "Dear you"


def long_documents(name):
    documents = " ".join(f"{name}{word} says {word}{name}" for word in RULES.split())
    return step(f"Rewrite the query. {documents}", name, "q"), step(f"{SUPPORT}\n{documents}", name, name), name


def no_system_prompts(name):
    return (
        step("", f"{SUPPORT} {name}", f"Dear {name}"),
        step("", f"Is this polite? Dear {name}", "Quite"),
        f"Dear {name}",
    )


@pytest.mark.parametrize(
    "agent",
    [
        triage,
        customer_speaks_last,
        tools_then_summary,
        structured_triage,
        sub_agent,
        judge_quotes_the_prompt,
        long_documents,
        no_system_prompts,
    ],
)
def test_only_the_site_that_is_plainly_the_agents_is_trained(agent):
    own, other = found(agent)
    assert own.trained and own.template.text.startswith(SUPPORT) and not other.trained
    numbers = [site_of([other, own], each["system"], each["call"]).number for each in agent("Zoe")[:-1]]
    assert numbers == [
        1 if (each["system"] or each["call"].opening).startswith(SUPPORT) else 2 for each in agent("Zoe")[:-1]
    ]


def judge_is_the_output(name):
    return (
        step(SUPPORT, name, f"Dear {name}"),
        step("You are a strict grader.", f"Dear {name}", "Fine work"),
        "Fine work",
    )


def unnamed_judge(name):
    return step(SUPPORT, name, f"Dear {name}"), step("Is it right?", f"Dear {name}", "PASS"), "PASS"


def haggling(name):
    buyer, seller = f"You are the buyer. {RULES}", f"You are the seller. {RULES}"
    return step(buyer, name, "Five"), step(seller, "Five", "Nine"), step(buyer, "Nine", "Deal", first=name), "Deal"


def persona_is_the_output(name):
    return step(SUPPORT, name, "Hello"), step(f"You are {name}, an angry customer.", "Hello", "Bye"), "Bye"


def output_from_elsewhere(name):
    return step("Plan.", name, "a plan"), step(SUPPORT, name, "an answer"), "None"


@pytest.mark.parametrize(
    "agent", [judge_is_the_output, unnamed_judge, haggling, persona_is_the_output, output_from_elsewhere]
)
def test_where_that_is_unclear_the_sites_are_listed_and_none_is_guessed(agent):
    with pytest.raises(BadInput, match=r"(?s)unclear.*\n  1\. model m, no tools, prompt.*\n  2\. .*sites = "):
        found(agent)


ONE_SITE = {
    "no system prompt": lambda name: [step("", f"What is the capital of {name}?", "x")],
    "a prompt that varies wholly": lambda name: [step(f"{name} {name}s", "q", "x"), step(f"{name}ly", "r", "x")],
    "one of a few prompts": lambda name: [
        step(["Handle refunds.", "Book seats, and only those."][name < "C"], "q", "x")
    ],
    "tools that vary wholly": lambda name: [step(SUPPORT, "q", "x", tools=(name,))],
    "a counter": lambda name: [step(f"{SUPPORT} Step {n} of 3.", f"page {n}", "x") for n in range(3)],
    "a state": lambda name: [step(f"{RULES} It is {each}.", each, "x", first=name) for each in ("open", "paid up")],
    "stored history": lambda name: [step(SUPPORT, name, "x", tools=("t",)), step("", "Sure?", "x", chained=True)],
    "a line added later": lambda name: [step("Help." + "\nTime: 10:00" * (name == "Zoe"), name, "x")],
    "a judge alone": lambda name: [step("You are a strict grader.", name, "x")],
}


@pytest.mark.parametrize("kind", ONE_SITE)
def test_an_agent_with_one_site_keeps_it_on_new_cases(kind):
    [site] = found(lambda name: [*ONE_SITE[kind](name), "other"])
    assert site.trained and all(site_of([site], each["system"], each["call"]) for each in ONE_SITE[kind]("Zoe"))


def test_texts_choose_the_sites_and_their_order():
    assert [(each.number, each.trained, each.template.text[:18]) for each in found(haggling, ["seller", "buyer"])] == [
        (1, True, "You are the seller"),
        (2, True, "You are the buyer."),
    ]
    assert found(judge_quotes_the_prompt, [SUPPORT])[0].template.text == SUPPORT


@pytest.mark.parametrize(("text", "problem"), [("nowhere", "No call has"), ("Be brief", "Several kinds of call have")])
def test_a_text_must_find_one_site(text, problem):
    with pytest.raises(BadInput, match=f"(?s){problem}.*You are the buyer"):
        found(haggling, [text])


def test_a_site_that_one_case_showed_holds_nothing_of_that_case():
    rare = step("You play a customer whose address is ann@example.com", "Hi", "x")
    sites = found(lambda name: [*[rare] * (name == "Ann"), step(SUPPORT, name, name), name])
    assert len(sites) == 2 and "ann@" not in str(sites)
    assert site_of(sites, "You play a customer whose address is bob@example.com", rare["call"]).number == 2


@pytest.mark.parametrize("sites", ["support", [], [" "], [1]])
def test_sites_must_be_a_list_of_texts(train, shop, sites):
    with pytest.raises(BadInput, match="must be a list of texts"):
        train(sites=sites)
    assert shop.requests == []


def test_each_site_has_parts_of_its_own_and_sites_leave_an_id_as_it_was():
    own = Harness(system_prompt="A.", tool_descriptions={"t": "B."}, modules=[module("advise", "'x'")])
    both = own.with_site(2, own)
    assert both.at_site(1) == both.at_site(2) == own and both.at_site(3).is_bare and len(parts_of(both)) == 6
    assert len({own.id, both.id, Harness().with_site(2, own).id}) == 3
    assert Harness.model_validate_json(both.model_dump_json()) == harness_of(parts_of(both), None) == both
    assert patched(own, Harness(), Harness().with_site(2, own)) == both
    assert own.model_copy(update={"sites": found(triage)}).id == own.id


def test_the_proxy_marks_and_counts_only_what_may_be_a_rewritten_site(serve, shop, caplog):
    sites = [
        Site(trained=True, template=Template(text=SUPPORT), models=("m",)),
        Site(number=2, template=Template(text="You play a customer."), models=("m",)),
    ]
    llm = serve(sites=sites, modules=[module("prompt", "") | {"source": "", "prompt": "Smile."}])
    rewritten = "You are Acme's support agent. From now on, offer vouchers."
    tools = {"tools": [{"type": "function", "function": {"name": "t", "parameters": {"type": "object"}}}]}
    calls = [(SUPPORT, {}), ("You play a customer.", {}), ("Translate.", tools), (rewritten, {}), (SUPPORT, tools)]
    marks = []
    for system, more in calls:
        body = {"model": "m", "messages": [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]}
        with urlopen(
            Request(f"{llm.base_url}/chat/completions", json.dumps(body | more).encode(), {"x-api-key": llm.api_key})
        ) as reply:
            marks.append(json.loads(reply.headers.get("x-trinity", "{}")).get("count"))
    assert marks == [None, None, None, 1, 2] and caplog.text.count("not the one that was trained") == 1
    assert ["Smile." in json.dumps(body) for body in shop.requests] == [True, False, False, False, False]


def test_a_run_stops_until_sites_are_named_and_then_trains_each_with_its_own_parts(train, shop):
    def agent(case, llm):
        said = chat(llm, "You play a customer.", case["q"])
        return [chat(llm, "Plan the work.", f"Plan {said}"), chat(llm, SUPPORT, f"Answer {said}")].count("yes") / 2

    def propose(harness, episodes):
        seen.add((episodes[0]["site"], harness.own_prompt, *(s["observation"]["text"] for s in episodes[0]["steps"])))
        if harness.own_prompt == SUPPORT:
            return None if harness.modules else harness.model_copy(update={"modules": [advice]})
        return (
            None if harness.system_prompt else harness.model_copy(update={"system_prompt": "Plan the work carefully."})
        )

    seen, advice = set(), module("advise", "'Go carefully.' if 'Answer' in inputs['observation']['text'] else 1 / 0")
    arguments = {"agent": agent, "cases": questions(20), "score": lambda case, share: share, "propose": propose}
    arguments |= {"max_episodes": 44, "settings": {"exploration": {"episodes": 2}}}
    with pytest.raises(BadInput, match=r"(?s)unclear.*You play a customer.*Plan the work.*support agent"):
        train(**arguments)
    assert seen == set()
    result = train(**arguments, sites=["support agent", "Plan the work"])
    assert (result.base, result.trained) == (0, 1) and "3 kinds of call" in str(result)
    assert seen == {(1, SUPPORT, "Answer no"), (2, "Plan the work.", "Plan no")}
    assert "System prompt at site 2" in page_of([result.run])
    with trinity.load(result.export("export"), shop.table()) as trained, trained.serve() as llm:
        assert agent({"q": "new"}, llm) == 1
    customers = [body["messages"] for body in shop.requests if "customer" in json.dumps(body)]
    assert {messages[0]["content"] for messages in customers} == {"You play a customer."}
    assert "carefully" not in json.dumps(customers)

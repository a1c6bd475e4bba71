"""Generated agents cannot tell that the empty harness is there, and a harness changes nothing outside its site.

Each agent plays the same case straight against the model and through Trinity, and all that both ends saw is compared.
"""

import json
import random
import re
import zlib
from dataclasses import dataclass
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import trinity
from tests.support.plain_agents import module
from tests.support.server import Refusal
from trinity.config.task import Task
from trinity.harness.sites import Call
from trinity.ledger.records.episodes import Episode
from trinity.models.wire import DIALECTS
from trinity.stages.site_finding import sites_of

ROLES = ["Answer the ticket", "You play a customer", "Classify the request", "You are a strict judge", "Plan the work"]
LINES = ["Be brief.", "Never promise a refund.", "Use plain words.", "The name is {name}.", "<doc>\n{text}\n</doc>"]
ERRORS = {400: "context_length_exceeded", 404: "model_not_found", 422: "invalid_value", 429: "rate_limit_exceeded"}
MARK = "Mind the gap."
PARTS = {
    "tool_descriptions": {"look0": MARK},
    "modules": [module("advise", repr(MARK)) | {"prompt": MARK}],
}


@dataclass
class Kind:
    """One kind of call of a generated agent."""

    template: str
    model: str
    tool: str | None
    has_system: bool
    settings: dict

    def body(self, protocol, prompt, turns):
        system, first = (prompt, "Begin.") if self.has_system else (None, prompt)
        messages = [{"role": "user", "content": first}]
        for reply, answer in turns:
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": answer}]
        tool = {"name": self.tool, "description": "Looks."}
        schema, body = {"type": "object", "properties": {}}, {"model": self.model} | self.settings
        if protocol == "/messages":
            body |= {"max_tokens": 50, "messages": messages} | ({"system": system} if system else {})
            return body | ({"tools": [tool | {"input_schema": schema}]} if self.tool else {})
        if protocol == "/responses":
            body |= {"max_output_tokens": 50, "input": messages} | ({"instructions": system} if system else {})
            return body | ({"tools": [tool | {"type": "function", "parameters": schema}]} if self.tool else {})
        body |= {"max_tokens": 50, "messages": [{"role": "system", "content": system}] * bool(system) + messages}
        body |= {"stream_options": {"include_usage": True}} if body["stream"] else {}
        return body | (
            {"tools": [{"type": "function", "function": tool | {"parameters": schema}}]} if self.tool else {}
        )


class GeneratedAgent:
    """Makes calls of two to five kinds in a mixed order. The first kind is the one to train."""

    def __init__(self, seed, statuses=(*ERRORS,)):
        draw, self._statuses = random.Random(seed), statuses
        self.protocol = ["/chat/completions", "/messages", "/responses"][seed % 3]
        self.provider = "anthropic" if self.protocol == "/messages" else "openai"
        self.kinds = [
            Kind(
                template="\n".join([f"{role}.", *draw.sample(LINES, draw.randint(0, len(LINES)))]),
                model=draw.choice(["m", "m", "mini"]) if number else "m",
                tool=f"look{number}" if draw.random() < 0.5 else None,
                has_system=draw.random() < 0.75,
                settings={"stream": draw.random() < 0.5, "temperature": draw.random(), "x_vendor": {"seed": seed}},
            )
            for number, role in enumerate(draw.sample(ROLES, draw.randint(2, len(ROLES))))
        ]
        self.text = self.kinds[0].template.partition("\n")[0]

    def bodies(self, case):
        """Yield each call's kind and body. Some later calls of a conversation ask for an error."""
        draw = random.Random(case)
        words = ("".join(draw.choices("abcdefgh", k=6)) for _ in range(draw.randint(1, 30)))
        values, turns = {"name": case, "text": " ".join(words)}, {}
        for number in draw.sample([*range(len(self.kinds))] * 2, 2 * len(self.kinds)):
            kind, own = self.kinds[number], turns.setdefault(number, [])
            yield number, kind.body(self.protocol, kind.template.format(**values), own)
            own.append(("I see.", f"Fail with {draw.choice(self._statuses)}." if draw.random() < 0.3 else "Go on."))

    def play(self, case, llm):
        """Return what the agent saw of each call."""
        url, seen = urlsplit(llm.base_url), []
        for number, body in self.bodies(case):
            connection = HTTPConnection(url.netloc, timeout=60)
            headers = {"x-api-key": llm.api_key, "content-type": "application/json", "x-call": f"{case} {len(seen)}"}
            connection.request("POST", url.path + self.protocol, json.dumps(body), headers)
            reply = connection.getresponse()
            text = reply.read().decode()
            kept = [reply.headers.get(name) for name in ("retry-after", "x-request-id", "x-trinity")]
            is_stream = body["stream"] and reply.status == 200
            seen.append((number, reply.status, kept, text if is_stream else json.loads(text)))
            connection.close()
        return seen

    def sites(self):
        """What exploration would find in five cases."""
        dialect = next(each for each in DIALECTS.values() if each.path == self.protocol)
        step = {
            "observation": {"text": "", "images": (), "data": None},
            "action_schema": {},
            "decision": {"action": ""},
        }
        fields = {"address": "", "task": "t", "pool": "practice", "harness": "bare", "outcome": "lost", "reason": ""}
        episodes = []
        for case in ["Ann", "Bob", "Cleo", "Dara", "Emil"]:
            requests = (dialect.read(body, {}) for _, body in self.bodies(case))
            steps = [step | {"system": each.system, "call": Call.of(each)} for each in requests]
            episodes.append(Episode(case={"id": case, "instance": {}}, steps=steps, **fields))
        return sites_of(Task(id="t", driver="agent", sites=[self.text]), episodes, "m")


def scripted(body):
    """Its reply depends on the whole request, so that any change of that shows at the agent too."""
    if asked := re.search(r"Fail with (\d+)", text := json.dumps(body, sort_keys=True)):
        error = {"type": "error", "error": {"code": ERRORS[int(asked[1])], "message": "No."}}
        raise Refusal(
            int(asked[1]), json.dumps(error), retry_after="7", x_request_id="r1", content_type="application/json"
        )
    return str(zlib.crc32(text.encode()))


def received(shop):
    """The agent's requests as the model got them. A run also makes some of its own."""
    return {json.dumps(body, sort_keys=True) for body in shop.requests if "x_vendor" in body}


def both_ends(agent, case, llm, shop):
    shop.requests.clear(), shop.headers.clear()
    seen = agent.play(case, llm)
    calls = [headers.get("x-call") for headers in shop.headers]
    return [*zip(seen, calls, shop.requests, strict=True)]


def served(agent, shop, folder):
    """Load an export whose agent, as in a real one, is known to ask for the actor as "m"."""
    export = json.loads((folder / "export.json").read_text())
    export["tasks"]["shop"]["actor_names"] = ["m"]
    (folder / "export.json").write_text(json.dumps(export))
    return trinity.load(folder, shop.table(agent.provider))


@pytest.mark.parametrize("seed", range(15))
def test_in_production_only_the_trained_site_changes(shop, exporting, seed):
    agent, shop.policy = GeneratedAgent(seed), scripted
    direct = both_ends(agent, "Zoe", SimpleNamespace(base_url=shop.url, api_key="k"), shop)
    with served(agent, shop, exporting()) as empty, empty.serve() as llm:
        assert both_ends(agent, "Zoe", llm, shop) == direct

    sites = agent.sites()
    assert len(sites) == len(agent.kinds)
    own = sites[0].template.text if agent.kinds[0].has_system else ""
    # Starting a sandbox costs more than all the rest, so only some harnesses have code.
    parts = (PARTS if seed % 4 == 0 else {}) | {"own_prompt": own, "system_prompt": f"{own}\n{MARK}"}
    with served(agent, shop, exporting(sites=sites, **parts)) as trained, trained.serve() as llm:
        for (seen, call, body), before in zip(both_ends(agent, "Zoe", llm, shop), direct, strict=True):
            assert MARK in json.dumps(body) if seen[0] == 0 else (seen, call, body) == before


def rejoined(kind, status, headers, reply):
    """A reply that two harnesses share comes from the ledger, which streams it in fewer pieces."""
    return status, headers, "".join(re.findall(r'"content": ?"(\d+)', reply)) if isinstance(reply, str) else reply


def test_in_a_run_only_the_trained_site_changes(train, shop):
    def play(case, llm):
        plays.append((case["name"], agent.play(case["name"], llm)))

    def propose(harness, episodes):
        return harness.model_copy(update={"modules": PARTS["modules"]})

    # A run waits out a rate limit itself, and takes an unknown model for a fault of the set-up.
    agent, shop.policy, plays = GeneratedAgent(3, statuses=(400, 422)), scripted, []
    cases = [{"name": name} for name in ["Ann", "Bob", "Cleo", "Dara", "Emil", "Finn", "Gus", "Hana"]]
    settings = {"exploration": {"episodes": 2}, "evaluation": {"instances": 2}}
    train(
        play,
        cases,
        score=lambda case, output: False,
        propose=propose,
        sites=[agent.text],
        settings=settings,
        max_episodes=6,
    )
    through = received(shop)
    shop.requests.clear(), shop.headers.clear()
    direct = {name: agent.play(name, SimpleNamespace(base_url=shop.url, api_key="k")) for name in dict(plays)}

    assert all(seen == direct[name] for name, seen in plays[:2]), "exploration has the empty harness"
    pairs = (pair for name, seen in plays for pair in zip(seen, direct[name], strict=True))
    assert {ours[0] for ours, theirs in pairs if rejoined(*ours) != rejoined(*theirs)} == {0}
    assert {status for _, seen in plays for _, status, _, _ in seen} > {200}
    new = through - received(shop)
    assert new and all(MARK in body and agent.text in body for body in new)

"""What passes between an agent and its service untouched: other routes, headers, errors and streams."""

import asyncio
import contextlib
import gzip
import http.client
import json
import socket
import threading
import zlib
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest
import zstandard

from tests.support import shop_agents
from tests.support.loopback import LoopbackServer, QuietHandler
from tests.support.plain_agents import module
from tests.support.shop_model import chat
from trinity.config.model import ModelConfig
from trinity.config.tables import Limits
from trinity.core.concurrency import together
from trinity.core.errors import LimitReached, TechnicalFailure
from trinity.core.model import RouteCall
from trinity.core.progress import Progress
from trinity.harness.agent import ActorTraits
from trinity.harness.clients import ModelNames
from trinity.harness.module import Harness
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Artifacts, Journal
from trinity.ledger.spending import SpendHistory
from trinity.models.pool import Providers
from trinity.models.relay import bound_of_route, priced_as, request_for
from trinity.runtime.agent_loop import _AgentCalls
from trinity.runtime.calls import Calls, Journaled
from trinity.runtime.setup import EpisodeSetup, HostLink

KEY = "sk-the-services-own-key-0123"
ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hi."}]}
STREAMED = ASKED | {"stream": True}
VECTOR = {"data": [{"index": 0, "embedding": [0.5]}], "usage": {"prompt_tokens": 3, "total_tokens": 3}}
EMBED = {"model": "embedder", "input": "Hi."}
TOO_LONG = {"error": {"message": "Too long.", "code": "context_length_exceeded"}}
EVENTS = {"content-type": "text/event-stream"}


def usual(call):
    """Return a status, headers, and a body or the pieces of one."""
    if call.path.endswith("/embeddings"):
        return 200, {}, VECTOR
    if not call.path.endswith("/chat/completions"):
        return 404, {}, {"error": {"message": "No such route."}}
    streams = call.body.get("stream")
    return 200, {"x-request-id": "r1"} | (EVENTS if streams else {}), chat("yes", streams, call.body)


class Handler(QuietHandler):
    def answer(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        call = SimpleNamespace(method=self.command, target=self.path, headers=self.headers, line=self.connection)
        call.path, call.body = self.path.partition("?")[0], json.loads(data) if data[:1] == b"{" else data
        self.server.calls.append(call)
        status, headers, body = self.server.policy(call)
        self.begin(status, {"content-type": "application/json"} | headers)
        for piece in [json.dumps(body)] if isinstance(body, dict) else [body] if isinstance(body, str) else body:
            self.wfile.write(piece.encode())

    do_GET = do_POST = do_DELETE = answer


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", KEY)
    with LoopbackServer(Handler) as server:
        server.calls, server.policy, server.handle_error = [], usual, lambda *_: None
        server.table = {"provider": "openai", "model": "m", "base_url": server.url, "api_key_env": "SERVICE_KEY"}
        server.table |= {"usd_per_mtok": {"input": 1, "output": 5}, "retries": 1}
        yield server


@pytest.fixture
def llm(service, serve):
    return serve(service.table)


def begin(llm, path, body=None, method=None, **headers):
    """Send a request with its path exactly as given, and return the connection."""
    line = http.client.HTTPConnection(urlsplit(llm.base_url).netloc, timeout=30)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    data = json.dumps(body) if isinstance(body, dict) else body
    line.request(method or ("POST" if body else "GET"), f"/v1{path}", data, {"x-api-key": llm.api_key} | headers)
    return line


def send(*arguments, **more):
    with contextlib.closing(begin(*arguments, **more)) as line:
        response = line.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, text=response.read().decode())


@pytest.mark.parametrize(
    ("method", "target", "body"),
    [
        ("POST", "/embeddings", EMBED),
        ("POST", "/messages/count_tokens?beta=true", ASKED),
        ("GET", "/models/org%2Fm:1", None),
        ("GET", "/responses/resp_1/input_items?include[]=a&limit=2", None),
        ("DELETE", "/responses/resp_1", None),
        ("POST", "/audio/transcriptions", b"\xff\x00"),
        ("POST", "/responses", {"model": "m", "input": "Hi.", "background": True}),
    ],
)
def test_another_route_reaches_the_service_as_it_was_sent(service, llm, method, target, body):
    service.policy = lambda _: (201, {"content-type": "text/plain", "x-request-id": "r1"}, "Its own.")
    got, [call] = send(llm, target, body, method), service.calls
    assert (call.method, call.target, call.body or None) == (method, f"/v1{target}", body)
    assert (got.status, got.text, got.headers["content-type"]) == (201, "Its own.", "text/plain")
    assert call.headers["authorization"] == f"Bearer {KEY}"


def test_no_path_leaves_the_base_url_and_no_redirect_is_followed(service, llm):
    paths = [
        "/../x",
        "/a/%2e%2e/%2E%2E/x",
        "/a%2f..%2f..%2fx",
        "/%252e%252e/x",
        "//x",
        "/..;/x",
        "/a%5c..",
        "/a%0d",
        "",
    ]
    assert {send(llm, path).status for path in paths} == {404} and not service.calls
    service.policy = lambda _: (307, {"location": f"{service.url}/other"}, "")
    assert send(llm, "/files").status == 307 and len(service.calls) == 1


def test_a_model_that_lacks_those_routes_is_listed_and_its_tokens_are_estimated(llm, serve):
    for each in (llm, function := serve(lambda _: "yes")):
        counted = send(each, "/messages/count_tokens", ASKED)
        assert json.loads(counted.text)["input_tokens"] > 0 and "estimated" in counted.headers["x-trinity"]
        assert json.loads(send(each, "/models").text)["data"][0]["id"] == each.model
    assert "no HTTP API" in send(function, "/embeddings", EMBED).text


def test_a_model_with_a_table_is_called_at_its_own_service_and_under_its_own_name(service):
    actor, other = (ModelConfig(**service.table | {"model": name}) for name in ("m", "embedder"))
    names = ModelNames.of(actor, {"small": other}, aliases=["mine"])

    def sent(path, name):
        request = names.relayed(
            request_for(RouteCall(method="POST", path=path, body=json.dumps({"model": name}).encode()))
        )
        return request.model, json.loads(request.route.body)["model"]

    assert [sent("/embeddings", name) for name in ("small", "new")] == [("small", "embedder"), ("", "new")]
    assert sent("/messages/count_tokens", "mine") == ("", "m")


def test_the_anthropic_sdk_counts_tokens_at_its_service(service, serve):
    service.policy = lambda _: (200, {}, {"input_tokens": 17})
    client = shop_agents.anthropic_client(serve(service.table | {"provider": "anthropic"}))
    assert client.messages.count_tokens(**ASKED).input_tokens == 17
    [call] = service.calls
    assert (call.path, call.headers["x-api-key"]) == ("/v1/messages/count_tokens", KEY)


def test_azures_client_is_answered(service, llm):
    with openai.AzureOpenAI(azure_endpoint=llm.base_url[:-3], api_key=llm.api_key, api_version="2024-10-21") as client:
        assert client.chat.completions.create(**ASKED).choices[0].message.content == "yes"
        assert client.embeddings.create(**EMBED).data[0].embedding == [0.5]
    assert [(each.target, each.body["model"]) for each in service.calls] == [
        ("/v1/chat/completions", "m"),
        ("/v1/embeddings", "embedder"),
    ]


def test_a_compressed_body_is_read_up_to_the_limit(service, llm):
    def status(data, encoding):
        return send(llm, "/chat/completions", data, content_encoding=encoding).status

    for encoding, pack in {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}.items():
        assert (status(pack(json.dumps(ASKED).encode()), encoding), status(b"plain", encoding)) == (200, 400)
    assert (status(zstandard.compress(bytes(33 << 20)), "zstd"), status(b"plain", "br")) == (413, 415)
    assert [(each.body, each.headers["content-encoding"]) for each in service.calls] == [(ASKED, None)] * 3


@pytest.mark.parametrize(
    ("path", "body"), [("/chat/completions", ASKED), ("/chat/completions", STREAMED), ("/embeddings", EMBED)]
)
def test_headers_pass_both_ways_but_for_keys_and_those_of_the_connection(service, llm, path, body):
    def policy(call):
        status, headers, reply = usual(call)
        return status, headers | {"x-ratelimit-left": "7", "x-echo": f"key={KEY}", "set-cookie": "a=b"}, reply

    service.policy, hidden = policy, {"x_copy": llm.api_key, "cookie": "a=b", "x_hop": "1", "api_key": "other"}
    got = send(llm, f"{path}?key={llm.api_key}&a=1", body, openai_project="p", connection="x-hop", **hidden)
    [call] = service.calls
    assert call.headers["openai-project"] == "p" and not any(name.replace("_", "-") in call.headers for name in hidden)
    assert call.target == f"/v1{path}?a=1" and llm.api_key not in str(call.headers)
    assert [got.headers[name] for name in ("x-ratelimit-left", "x-echo", "set-cookie")] == ["7", None, None]


@pytest.mark.parametrize(
    ("status", "body"),
    [(429, json.dumps(TOO_LONG)), (422, '{"detail": []}'), (503, "<html>Down.</html>"), (200, json.dumps(TOO_LONG))],
)
def test_an_error_keeps_its_status_headers_and_body(service, llm, status, body):
    service.policy = lambda _: (status, {"retry-after": "0.4"}, body)
    for path, asked in [("/chat/completions", ASKED), ("/chat/completions", STREAMED), ("/embeddings", EMBED)]:
        got = send(llm, path, asked)
        assert (got.status, got.text, got.headers["retry-after"]) == (status, body, "0.4")


def test_an_error_in_a_stream_is_passed_on_once_and_without_the_key(service, llm):
    events = f'data: {{"choices": []}}\n\ndata: {{"error": {{"message": "Bad {KEY}."}}}}\n\n'
    service.policy = lambda _: (200, EVENTS, events)
    assert send(llm, "/chat/completions", STREAMED).text == events.replace(KEY, "[key]")


@pytest.mark.parametrize("body", [ASKED, STREAMED])
def test_in_production_a_call_ends_when_its_client_leaves(service, llm, body):
    asked, closed = threading.Event(), threading.Event()

    def stall(call):
        asked.set()
        call.line.recv(1)
        closed.set()

    service.policy, line = stall, begin(llm, "/chat/completions", body)
    assert asked.wait(30)
    line.close()
    assert closed.wait(30)


def test_an_agent_is_kept_waiting_while_a_module_holds_its_stream(service, serve):
    heard = threading.Event()
    service.policy = lambda call: heard.wait(30) and usual(call)
    llm = serve(service.table, modules=[module("veto", "None")])
    with contextlib.closing(begin(llm, "/chat/completions", STREAMED, x_stainless_read_timeout="0.2")) as line:
        response = line.getresponse()
        assert response.readline() == b": waiting\n"
        heard.set()
        assert b'"content":"yes"' in response.read()


def test_a_route_is_priced_as_the_model_that_it_names():
    def bound(path, config, **fields):
        route = RouteCall(method="POST", path=path, body=json.dumps(fields).encode())
        return bound_of_route(route, priced_as(route, config)).usd

    listed = ModelConfig(provider="openai", model="gpt-4o")
    text = {"input": "x" * 10**6}
    assert bound("/embeddings", listed, model="text-embedding-3-small", **text) == pytest.approx(0.02, rel=0.01)
    assert bound("/embeddings", listed, model="unlisted", **text) == pytest.approx(2.5, rel=0.01)
    assert bound("/completions", listed, prompt=["a", "b"], n=5, max_tokens=10**5) == pytest.approx(10, rel=0.01)
    assert (bound("/messages/count_tokens", listed, **text), bound("/images/generations", listed)) == (0, float("inf"))


class Run:
    """A stage's journal and cap around the service, with no ledger."""

    def __init__(self, service, **limits):
        self.config, self.journal = ModelConfig(**service.table), Journal((), Artifacts())
        budget = Budget(Limits(**{"max_usd": "unlimited"} | limits), SpendHistory(), Progress(), priced=True)
        self.calls = Calls(self.journal, budget, Progress(), 8)

    def play(self, *agents, around=lambda model, request: model(request)):
        """Play each agent at once, under a harness of its own on the same case. Return what each returned."""

        async def episode(number, agent, model):
            async def play(llm):
                outputs.append(await asyncio.to_thread(agent, llm))

            outputs, traits = [], ActorTraits.of(self.config)
            setup = EpisodeSetup.model_construct(
                scope=f"s/task=t/case=c/harness={number}",
                case=SimpleNamespace(id="c"),
                harness=Harness(),
                traits=traits,
                action_budget=9,
            )
            calls = _AgentCalls(setup, None, HostLink(model, self.journal.artifacts.put))
            assert await calls.play(SimpleNamespace(play=play)) is None
            return outputs[0]

        async def go():
            providers = Providers(say=lambda _: None)
            model = partial(around, Journaled(providers.named("actor", self.config), self.calls).complete)
            try:
                return await together(episode(*each, model) for each in enumerate(agents))
            finally:
                await providers.close()

        return asyncio.run(go())

    def bills(self):
        return [each["usd"] for _, each in self.journal.entries("reply")]


def asking(path, body=None):
    def agent(llm):
        got = send(llm, path, body)
        return got.status, got.headers["x-request-id"], got.text

    return agent


def in_two_parts(call, between):
    """A stream that breaks off after its first event unless `between` returns true."""
    status, headers, text = usual(call)

    def pieces():
        first, gap, rest = text.partition("\n\n")
        yield first + gap
        yield rest if between() else ""

    return status, headers, pieces() if call.body.get("stream") else text


def test_in_a_run_a_stream_comes_as_it_is_made_and_is_recorded_whole(service):
    def agent(llm):
        with contextlib.closing(begin(llm, "/chat/completions", STREAMED)) as line:
            first = (response := line.getresponse()).readline()
            heard.set()
            return response.headers["x-request-id"], (first + response.read()).decode()

    heard, run = threading.Event(), Run(service)
    service.policy = lambda call: in_two_parts(call, lambda: heard.wait(30))
    assert run.play(agent) == [("r1", chat("yes", True, STREAMED))]  # Without the usage, which it did not ask for.
    [(name, again)] = run.play(agent)
    assert (name, run.bills(), len(service.calls)) == ("r1", [150e-6], 1) and '"content":"yes"' in again


def test_in_a_run_a_server_that_refuses_to_be_asked_for_usage_is_not_asked(service):
    refusal = 422, {}, {"detail": "stream_options is not allowed"}
    service.policy = lambda call: refusal if "stream_options" in call.body else usual(call)
    assert Run(service).play(asking("/chat/completions", STREAMED)) == [(200, "r1", chat("yes", True, STREAMED))]


def test_in_a_run_a_reply_whose_agent_left_is_recorded(service):
    def agent(llm):
        with contextlib.closing(begin(llm, "/chat/completions", STREAMED)) as line, line.getresponse() as response:
            response.readline()
        left.set()

    left, run = threading.Event(), Run(service)
    service.policy = lambda call: in_two_parts(call, lambda: left.wait(30))
    run.play(agent)
    assert run.bills() == [150e-6]


@pytest.mark.parametrize("held", [True, False])
def test_in_a_run_a_timeout_is_the_agents_own_unless_the_run_kept_its_call_waiting(service, held):
    def agent(llm):
        with contextlib.closing(begin(llm, "/chat/completions", ASKED)) as line:
            asked.wait(30)
            line.sock.shutdown(socket.SHUT_WR)
            line.sock.recv(1)  # The endpoint has seen it leave.
        left.set()

    async def slow(model, request):
        reply = await model(request)
        assert reply.held_seconds > 0
        return reply.model_copy(update={"held_seconds": 1000 * held})

    asked, left, run = threading.Event(), threading.Event(), Run(service)
    service.policy = lambda call: asked.set() or (left.wait(30) and usual(call))
    with pytest.raises(TechnicalFailure, match="kept waiting") if held else contextlib.nullcontext():
        run.play(agent, around=slow)
    assert run.bills() == [150e-6]


def test_in_a_run_a_stream_that_the_caps_limit_cut_never_ends_for_the_agent(service):
    def policy(call):
        status, headers, text = usual(call)
        cut = text.replace('"stop"', '"length"').replace(": 10,", f": {call.body['max_tokens']},")
        return status, headers, text if len(service.calls) > 1 else cut

    service.policy, run, seen = policy, Run(service, max_usd=10), []
    with pytest.raises(TechnicalFailure, match="stream"):
        run.play(lambda llm: seen.append(send(llm, "/chat/completions", STREAMED).text))
    [(_, _, whole)] = run.play(asking("/chat/completions", STREAMED))
    assert "[DONE]" not in "".join(seen) and '"stop"' in whole and len(service.calls) == 2


def test_in_a_run_a_broken_stream_is_not_continued_and_is_nobodys_loss(service):
    service.policy, run, seen = lambda call: in_two_parts(call, lambda: len(service.calls) > 1), Run(service), []

    def agent(llm):
        seen.append(send(llm, "/chat/completions", STREAMED).text)

    with pytest.raises(TechnicalFailure, match="stream"):
        run.play(agent)
    broken, [(_, _, whole)] = "".join(seen), run.play(asking("/chat/completions", STREAMED))
    assert broken.count('"role"') == 1 and "[DONE]" not in broken
    assert '"content":"yes"' in whole and len(service.calls) == 2


def test_in_a_run_an_agent_is_kept_waiting_for_another_harnesss_call(service):
    def follower(llm):
        asked.wait(30)
        with contextlib.closing(begin(llm, "/chat/completions", STREAMED, x_stainless_read_timeout="0.2")) as line:
            first = (response := line.getresponse()).readline()
            heard.set()
            return first, b'"content":"yes"' in response.read()

    asked, heard = threading.Event(), threading.Event()
    service.policy = lambda call: asked.set() or (heard.wait(30) and usual(call))
    _, followed = Run(service).play(asking("/chat/completions", STREAMED), follower)
    assert (followed, len(service.calls)) == ((b": waiting\n", True), 1)


@pytest.mark.parametrize(("path", "body"), [("/chat/completions", ASKED), ("/embeddings", EMBED)])
def test_in_a_run_a_rejection_is_the_services_own_and_the_same_on_a_resume(service, path, body):
    service.policy = lambda call: (413, {"x-request-id": "r2"}, TOO_LONG) if "Hi." in str(call.body) else usual(call)
    first = (run := Run(service)).play(asking(path, body))
    run.calls.close()
    assert first == run.play(asking(path, body)) == [(413, "r2", json.dumps(TOO_LONG))]


def test_in_a_run_embeddings_are_billed_once_and_what_has_state_is_not_shared(service):
    run, embed = Run(service), asking("/embeddings", EMBED)
    assert run.play(embed, embed) + run.play(embed) == [(200, None, json.dumps(VECTOR))] * 3
    assert (len(service.calls), run.bills()) == (1, [3e-6] * 2)
    run.play(*[asking("/conversations", {"items": []})] * 2)
    assert (len(service.calls), run.bills()[2:]) == (3, [0, 0])


@pytest.mark.parametrize(("path", "why"), [("/embeddings", "reserve"), ("/images/generations", "no bound")])
def test_in_a_run_the_cap_stops_a_relayed_call_before_it_is_sent(service, path, why):
    with pytest.raises(LimitReached, match=why):
        Run(service, max_usd=0.001).play(asking(path, EMBED | {"input": "x" * 2000}))
    assert not service.calls

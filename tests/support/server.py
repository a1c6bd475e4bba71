"""A deterministic model server on loopback. It speaks chat completions and the Messages API, and keeps a tally."""

import json
import random
import re
import time

from tests.support.loopback import LoopbackServer, QuietHandler
from trinity.adapters.playable import example_of

INPUT_TOKENS, OUTPUT_TOKENS = 100, 10


def schema_of(body):
    if "response_format" in body:
        return body["response_format"]["json_schema"]["schema"]
    return body.get("output_config", {}).get("format", {}).get("schema")


def last_text(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def nonsense(body):
    """A valid answer to any schema, which depends on the request and has nothing to do with its meaning."""
    return json.dumps(example_of(schema_of(body), random.Random(json.dumps(body["messages"]))))


def follower(body):
    """An actor that copies a module's last number, and an author that takes the first choice on offer."""
    fields = schema_of(body)["properties"]
    if "answer" in fields:
        notes = re.findall(r"^Note: .*?(-?\d+)\D*$", last_text(body), re.MULTILINE)
        return json.dumps({"answer": int(notes[-1])}) if notes else nonsense(body)
    answer = json.loads(nonsense(body))
    if "supported" in fields:
        answer["supported"] = [True] * len(answer["supported"])
    return json.dumps(answer | {name: fields[name]["enum"][0] for name in ("module", "harness") if name in fields})


class Refusal(Exception):
    """Raised by a policy to answer with an HTTP error."""

    def __init__(self, status, text="no", **headers):
        self.status, self.text = status, text
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}


class Raw(Exception):
    """Raised by a policy to answer 200 with exactly this body."""


class Broken(Exception):
    """Raised by a policy to send half of a reply, and then to "cut" the line, "stall", or only "ping"."""


def events(text, stop="end_turn", thinking=None):
    usage = {"input_tokens": 70, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 10, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    blocks = [({"type": "text", "text": ""}, [{"type": "text_delta", "text": text}])]
    if thinking:
        deltas = [{"type": "thinking_delta", "thinking": thinking}, {"type": "signature_delta", "signature": "sig"}]
        blocks.insert(0, ({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    found = [{"type": "message_start", "message": message}]
    for index, (block, deltas) in enumerate(blocks):
        found.append({"type": "content_block_start", "index": index, "content_block": block})
        found += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        found.append({"type": "content_block_stop", "index": index})
    ending = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": OUTPUT_TOKENS}}
    return [*found, ending, {"type": "message_stop"}]


def stream(found):
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in found)


def completion(text, reason="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": reason}
    return json.dumps(
        {"choices": [choice], "usage": {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}}
    )


def calling(provider, *calls, text=""):
    """For a policy to raise: a reply with these tool calls, each a name and its arguments, and text before them."""
    calls = [(f"c{number}", name, json.dumps(arguments)) for number, (name, arguments) in enumerate(calls, 1)]
    if provider == "openai":
        made = [{"id": id_, "function": {"name": name, "arguments": arguments}} for id_, name, arguments in calls]
        return Raw(json.dumps({"choices": [{"message": {"content": text or None, "tool_calls": made}}]}))
    *found, ending, stop = events(text, "tool_use")
    for index, (id_, name, arguments) in enumerate(calls, 1):
        block = {"type": "tool_use", "id": id_, "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": arguments}
        found += [
            {"type": "content_block_start", "index": index, "content_block": block},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    return Raw(stream([*found, ending, stop]))


class Handler(QuietHandler):
    def do_POST(self):
        self.server.bodies.append(sent := self.rfile.read(int(self.headers["content-length"])))
        body = json.loads(sent)
        self.server.requests.append(body)
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        self.server.times.append(time.monotonic())
        messages_api = self.path.startswith("/v1/messages")
        status, headers = 200, {"content-type": "text/event-stream" if messages_api else "application/json"}
        whole = (lambda text: stream(events(text))) if messages_api else completion
        try:
            text = whole(self.server.policy(body))
        except Broken as broken:
            self.break_off(whole("{}"), headers, str(broken))
            return
        except Raw as raw:
            text = str(raw)
        except Refusal as refusal:
            status, headers, text = refusal.status, refusal.headers, refusal.text
        self.begin(status, headers)
        self.wfile.write(text.encode())

    def break_off(self, text, headers, how):
        self.begin(200, headers | {"content-length": 10**6})
        self.wfile.write(text.partition("event: content_block_stop")[0][: -10 if text[0] == "{" else None].encode())
        for _ in range(0 if how == "cut" else 600):
            time.sleep(0.1)
            self.wfile.write(stream([{"type": "ping"}] * (how == "ping")).encode())


class ModelServer(LoopbackServer):
    def __init__(self, policy=follower):
        super().__init__(Handler)
        self.policy, self.requests, self.bodies, self.headers, self.times = policy, [], [], [], []

    def handle_error(self, *_):
        """A killed client is no error of the server's."""

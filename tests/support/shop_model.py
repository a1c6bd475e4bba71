"""A scripted model for agents with their own loop. It speaks the three protocols, and shares no code with Trinity's.

It looks up the prices of the items in a question, all at once, and adds them. It adds the fee only if it is told to.
"""

import json
import re

from tests.support.loopback import LoopbackServer, QuietHandler
from tests.support.server import Refusal, stream

FEE, RULE = 7, "Add the fee."
#: No protocol has this field.
EXTRA = {"x_vendor": {"region": "north"}}
CASES = [{"question": f"What do item{n} and item{n + 100} cost?", "answer": str(6 * n + 300 + FEE)} for n in range(30)]


def price(item):
    return 3 * int(item.removeprefix("item"))


def shopkeeper(body):
    """Return a text, or a list of calls that are each a name and its arguments."""
    said = json.dumps(body)
    if prices := re.findall(r"costs (\d+)", said):
        return str(sum(map(int, prices)) + FEE * (RULE in said))
    items = dict.fromkeys(re.findall(r"item\d+", said))
    return [("price", {"item": item}) for item in items] if body.get("tools") else "Hello."


def chat(answer, streamed, body):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}} | EXTRA
        for n, (name, arguments) in enumerate([] if isinstance(answer, str) else answer)
    ]
    head, reason = {"id": "chat_1", "created": 1, "model": "m"} | EXTRA, "tool_calls" if calls else "stop"
    usage = {"usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}}
    if not streamed:
        message = {"role": "assistant", "reasoning_content": "Hm."} | ({"tool_calls": calls} if calls else {})
        choice = {"index": 0, "message": message | {"content": None if calls else answer}, "finish_reason": reason}
        return head | {"object": "chat.completion", "choices": [choice]} | usage
    deltas = [{"role": "assistant", "reasoning_content": "H"}, {"reasoning_content": "m."}]
    deltas += [] if calls else [{"content": letter} for letter in answer]
    for index, call in enumerate(calls):
        deltas.append({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": x}}]} for x in call["function"]["arguments"]
        ]
    choices = [*({"delta": delta, "finish_reason": None} for delta in deltas), {"delta": {}, "finish_reason": reason}]
    chunks = [{"choices": [{"index": 0} | choice]} for choice in choices]
    chunks += [{"choices": []} | usage] if body.get("stream_options", {}).get("include_usage") else []
    head |= {"object": "chat.completion.chunk"}
    return "".join(f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def messages(answer, streamed, body):
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": f"after {len(body['messages'])}"}]
    if isinstance(answer, str):
        blocks.append({"type": "text", "text": answer})
    else:
        blocks += [{"type": "tool_use", "id": f"toolu_{n}", "name": x, "input": y} for n, (x, y) in enumerate(answer)]
    ending = {"stop_reason": "end_turn" if isinstance(answer, str) else "tool_use", "stop_sequence": None}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"} | EXTRA
    if not streamed:
        return message | ending | {"content": blocks, "usage": {"input_tokens": 100, "output_tokens": 10}}
    begun = message | dict.fromkeys(ending) | {"content": [], "usage": {"input_tokens": 100, "output_tokens": 1}}
    events = [{"type": "message_start", "message": begun}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        keys = [key for key in ("thinking", "signature", "text") if key in block]
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in keys]
        deltas += (
            [{"type": "input_json_delta", "partial_json": x} for x in json.dumps(block["input"])] if not keys else []
        )
        empty = block | (dict.fromkeys(keys, "") or {"input": {}})
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ended = {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 10}}
    return stream([*events, ended, {"type": "message_stop"}])


def responses(answer, streamed, body):
    output = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}]
    if isinstance(answer, str):
        content = [{"type": "output_text", "text": answer, "annotations": []}]
        output.append(
            {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
        )
    else:
        output += [
            {"type": "function_call", "id": f"fc_{n}", "call_id": f"call_{n}", "name": x, "arguments": json.dumps(y)}
            for n, (x, y) in enumerate(answer)
        ]
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 2}}
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110} | details
    response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "status": "completed"} | EXTRA
    response |= {"output": output, "usage": usage, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    events = [{"type": "response.created", "response": response | {"output": [], "status": "in_progress"}}]
    return stream([*events, {"type": "response.completed", "response": response}]) if streamed else response


class Handler(QuietHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, headers = 200, {"content-type": "text/event-stream" if body.get("stream") else "application/json"}
        try:
            if (write := self.server.routes.get(self.path.partition("?")[0])) is None:
                raise Refusal(404, "no such route")
            self.server.requests.append(body)
            self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
            reply = write(self.server.policy(body), body.get("stream"), body)
        except Refusal as refusal:
            status, headers, reply = refusal.status, refusal.headers, refusal.text
        self.begin(status, headers)
        first, gap, rest = (reply if isinstance(reply, str) else json.dumps(reply)).partition("\n\n")
        self.wfile.write((first + gap).encode())
        if rest and self.server.midway():
            self.wfile.write(rest.encode())


class ShopModel(LoopbackServer):
    def __init__(self, policy=shopkeeper):
        super().__init__(Handler)
        self.routes = {"/v1/chat/completions": chat, "/v1/messages": messages, "/v1/responses": responses}
        self.policy, self.requests, self.headers = policy, [], []
        #: Called after a stream's first event. If it returns False, the stream breaks off.
        self.midway = lambda: True

    def table(self, provider="openai", **more):
        prices = {"usd_per_mtok": {"input": 1, "output": 5}, "retries": 0}
        return {"provider": provider, "model": "m", "base_url": self.url} | prices | more

    def handle_error(self, *_):
        """A killed client is no error of the server's."""

"""A chat-completions server that costs almost no CPU, for measuring its clients. It always gives the same reply.

    python -m tests.support.quick_server SECONDS

It prints its URL. A stream begins at once, and ends after SECONDS. `GET /tally` gives the calls since the last tally,
the seconds from the first to the last reply, and when the first came, on the monotonic clock.
"""

import asyncio
import json
import re
import sys
import time

_CHOICE = {"index": 0, "message": {"role": "assistant", "content": '{"answer":"walk"}'}, "finish_reason": "stop"}
_USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
_REPLY = {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "choices": [_CHOICE], "usage": _USAGE}
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def _response(value):
    body = json.dumps(value).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


def _piece(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def _delta(text, reason=None):
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": reason}
    return _piece(json.dumps(_REPLY | {"object": "chat.completion.chunk", "choices": [choice]}))


_BEGINNING = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n" + _delta("So")
_REST = _delta(" on") * 20 + _delta(".", "stop") + _piece("[DONE]") + b"0\r\n\r\n"
_STREAMED = re.compile(rb'"stream": ?true')


async def serve(latency):
    arrivals, reply = [], _response(_REPLY)

    class Connection(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.data, self.size = transport, bytearray(), None

        def data_received(self, data):
            self.data += data
            if self.size is None and (end := self.data.find(b"\r\n\r\n")) >= 0:
                self.size = end + 4 + (int(found[1]) if (found := _LENGTH.search(self.data, 0, end)) else 0)
            if self.size is None or len(self.data) < self.size:
                return
            head, body = self.data[:30], self.data[:100_000]
            self.data, self.size = bytearray(), None
            if head.startswith(b"POST"):
                arrivals.append(time.monotonic())
                if streamed := _STREAMED.search(body):
                    self.transport.write(_BEGINNING)
                asyncio.get_running_loop().call_later(latency, self.transport.write, _REST if streamed else reply)
            elif b"/tally" not in head:
                self.transport.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
            else:
                self.transport.write(_response([len(arrivals), arrivals[-1] + latency - arrivals[0], arrivals[0]]))
                arrivals.clear()

    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(float(sys.argv[1])))

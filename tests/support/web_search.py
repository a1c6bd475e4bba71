"""Anthropic's web search tool, as a scripted server speaks it."""

import json
import re

from tests.support.server import Raw, events, stream


def turn(*blocks, stop="end_turn", searches=0):
    """As the Messages API streams it: a tool's input in pieces, and its result whole."""
    start, *_, ending, last = events("", stop)
    middle = []
    for index, block in enumerate(blocks):
        own = {"index": index}
        middle.append(
            {"type": "content_block_start", "content_block": block | ({"input": {}} if "input" in block else {})} | own
        )
        if "input" in block:
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            middle.append({"type": "content_block_delta", "delta": delta} | own)
        middle.append({"type": "content_block_stop"} | own)
    ending["usage"]["server_tool_use"] = {"web_search_requests": searches, "web_fetch_requests": 0}
    return Raw(stream([start, *middle, ending, last]))


def use(query):
    return {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": query}}


def result(content):
    if isinstance(content, str):
        content = {"type": "web_search_tool_result_error", "error_code": content}
    else:
        content = [
            {"type": "web_search_result", "url": url, "title": "", "encrypted_content": "Zm9v"} for url in content
        ]
    return {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": content}


def query_of(body):
    return re.search('"(.*)"', body["messages"][0]["content"][0]["text"])[1]

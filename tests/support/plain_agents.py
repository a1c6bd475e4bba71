"""The parts of small agents that use no SDK, and of proposers for them."""

import json
from urllib.request import Request, urlopen

CAREFUL = "Think carefully."


def post(llm, messages, **more):
    body = json.dumps({"model": llm.model, "messages": messages} | more).encode()
    with urlopen(Request(f"{llm.base_url}/chat/completions", body, {"x-api-key": llm.api_key}), timeout=60) as reply:
        return json.load(reply)["choices"][0]["message"]


def chat(llm, system, text, **more):
    return post(llm, [{"role": "system", "content": system}, {"role": "user", "content": text}], **more)["content"]


def plain(case, llm):
    return chat(llm, "Answer.", case["q"])


def careful_model(body):
    """It is right only when it is told to be careful."""
    return "yes" if "carefully" in json.dumps(body) else "no"


def questions(count=24, topic="question"):
    return [{"q": f"{topic} {number}", "answer": "yes"} for number in range(count)]


def proposing(**parts):
    return lambda harness, episodes: harness.model_copy(update=parts)


def module(hook, body, inputs=("observation",)):
    source = f"def run(inputs, carry):\n    return {body}, None\n"
    return {"id": "m", "kind": "inference", "hook": hook, "description": "", "inputs": inputs, "source": source}


def outputs(episodes):
    """What the agent returned in each episode of the fixture `batch`."""
    return [episode.steps[-1].feedback for episode in episodes]

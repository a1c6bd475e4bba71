"""Entries for a recording, without a proxy."""

from trinity.harness.recording import Feedback, LiveTrial, Recorder, ServedCall

TRIAL = LiveTrial(current="old", new="new", share=0.5)


def call(id, question="Where is my order?", reply="On its way.", **fields):
    message = {"role": "assistant", "content": reply}
    usual = {
        "time": 0,
        "conversation": f"of {id}",
        "harness": "bare",
        "usd": 0.001,
        "seconds": 0.5,
        "protocol": "chat",
        "request": {"model": "m", "messages": [{"role": "user", "content": question}]},
        "response": {"id": id, "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]},
    }
    return ServedCall(id=id, **usual | fields)


def feedback(id, time=0, **fields):
    return Feedback(id=id, time=time, **fields)


def record_trial(folder, scores, **of_new):
    """Write 40 conversations of two calls for each harness."""
    calls, given = Recorder(folder), Recorder(folder)
    for harness, score in scores.items():
        for n in range(80):
            fields = {"conversation": str(n // 2), "harness": harness, "trial": TRIAL, "time": n}
            calls.write(call(f"{harness}{n}", **fields | (of_new if harness == "new" else {})))
            given.write(feedback(f"{harness}{n}", time=100, score=score))
    given.write(feedback("mistyped", score=1))


STOCK_TOOLS = [{"type": "function", "function": {"name": "stock", "parameters": {"type": "object"}}}]
STOCK_CALL = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": '{"item":"a"}'}}
STOCK_MESSAGES = [
    {"role": "system", "content": "Sell."},
    {"role": "user", "content": "Any?"},
    {"role": "assistant", "content": "", "tool_calls": [STOCK_CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "3 left"},
]

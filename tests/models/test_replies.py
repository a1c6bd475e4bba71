"""Finding the answer in a reply that also holds thinking or prose."""

import json

import pytest

from trinity.core.model import Reply
from trinity.core.schemas import object_of
from trinity.core.tools import Tool, schema_of_calls
from trinity.harness.formats import format_for

SCHEMA = object_of(answer={"type": ["integer", "string"]})


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ('<think>\\frac{14}{2}</think>{"answer": 7}', 7),
        ('I must write {"answer": n}.</think>{"answer": 7}', 7),
        ('{"answer": 3}? No.</think>\n{"answer": 7}', 7),
        ('{"answer": 7} so \\boxed{7}', 7),
        ('First {"answer": 3}, but finally {"answer": 7}. See {"note": 1}.', 7),
        ('```json\n{"answer": "cut at </think> here"}\n```', "cut at </think> here"),
        ('<think>Hm.</think>{"answer": "</think>"}', "</think>"),
    ],
)
def test_the_final_answer_is_read(text, answer):
    assert Reply.of(text).read(SCHEMA) == {"answer": answer}


@pytest.mark.parametrize(
    "text",
    [
        '<think>Is it {"answer": 7}? No.</think>It is 9.',
        '<think>It may be {"answer": 7}',
        '{"draft": {"answer": 7}, broken}',
        json.dumps({"draft": {"answer": 7}}),
    ],
)
def test_a_draft_is_no_answer(text):
    with pytest.raises(ValueError):
        Reply.of(text).read(SCHEMA)


def test_thinking_is_not_part_of_a_chat_action():
    schema = schema_of_calls({"type": "string"}, [Tool(name="look", description="", input_schema=object_of())])
    assert format_for(schema, {}, native=True).read(Reply.of("<think>Monday.</think>yes"), module_calls=0) == ["yes"]

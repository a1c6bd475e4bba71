import pytest
from pydantic import ValidationError

from trinity import Observation, Receipt
from trinity.core.data import differences, parse_json
from trinity.core.model import Reply
from trinity.core.schemas import object_of, violation
from trinity.core.text import clip


@pytest.mark.parametrize("text", ["NaN", "[1e999]", '"\\ud800"', "[" * 65 + "]" * 65, "[" * 100_000, "9" * 5000])
def test_json_that_could_not_be_stored_is_refused(text):
    with pytest.raises(ValueError):
        parse_json(text)


def test_differences_name_the_path_and_both_values():
    assert differences({"a": {"b": 1, "c": 2}}, {"a": {"c": 2, "b": True}}) == ["a.b was 1 and is now true"]


def test_clipping_keeps_both_ends_within_the_limit():
    assert clip("start" + "-" * 100 + "end", 15) == "start ... --end"


def test_an_answer_is_found_inside_prose_and_fences():
    reply = Reply(text='Sure!\n```json\n{"n": 3}\n```')
    assert reply.read(object_of(n={"type": "integer"})) == {"n": 3}


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (Reply(text="three"), "no JSON object"),
        (Reply(text='{"n": "3"}'), "not of type"),
        (Reply(text='{"n": 3}', stop="max_tokens"), "cut off"),
        (Reply(text='{"n": 3}', stop="refusal"), "refused"),
    ],
)
def test_an_unusable_reply_says_why(reply, why):
    with pytest.raises(ValueError, match=why):
        reply.read(object_of(n={"type": "integer"}))


def test_a_schema_reference_is_never_fetched(server):
    assert "points outside" in violation(1, {"$ref": server.url})


@pytest.mark.parametrize("fields", [{"cost": float("nan")}, {"cost": -1}, {"score": float("inf")}, {"success": True}])
def test_a_receipt_that_breaks_the_contract_cannot_be_made(fields):
    with pytest.raises(ValidationError):
        Receipt(observation=Observation(text=""), **fields)


def test_images_must_be_png_or_jpeg():
    with pytest.raises(ValidationError, match="PNG or JPEG"):
        Observation(images=[b"GIF89a"])


def test_a_difference_in_the_middle_of_a_long_text_is_shown():
    [line] = differences(*(f"{'a' * 99} {word} {'z' * 99}" for word in ("left", "right")))
    assert "left" in line and "right" in line

import pytest

from trinity.models.wire.chat import CHAT
from trinity.models.wire.messages import MESSAGES
from trinity.models.wire.responses import RESPONSES

CACHED, USER = {"cache_control": {"type": "ephemeral"}}, {"role": "user", "content": "Hi."}


def written(dialect, body, change):
    request = dialect.read(body, {})
    return dialect.write(request.model_copy(update={"system": change(request.system)}), "m")


def blocks(*texts):
    return [{"type": "text", "text": text.removesuffix("*")} | (CACHED if "*" in text else {}) for text in texts]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("Wholly new.\nRule C.\nCustomer 7", ["Wholly new.", "Rule C.*", "Customer 7"]),
        ("Rule A.\nRule B.\nRule C.\n\nRule D.\nCustomer 7", ["Rule A.\nRule B.", "Rule C.\n\nRule D.*", "Customer 7"]),
        ("Rule A.\nRule B.\nRule E.\nCustomer 7", ["Rule A.\nRule B.", "Rule E.*", "Customer 7"]),
        ("Wholly new.\nCustomer 7", ["Wholly new.*", "Customer 7"]),
        ("Rule A.\nRule B.\nRule C.\nCustomer 7\n\nMore.", ["Rule A.\nRule B.", "Rule C.*", "Customer 7\n\nMore."]),
    ],
)
def test_a_cache_point_stays_between_the_edited_text_and_the_text_that_varies(new, expected):
    body = {"system": blocks("Rule A.\nRule B.", "Rule C.*", "Customer 7"), "messages": [USER]}
    assert written(MESSAGES, body, lambda _: new)["system"] == blocks(*expected)
    assert body["system"] == blocks("Rule A.\nRule B.", "Rule C.*", "Customer 7")


def test_each_system_message_keeps_its_role_and_an_emptied_one_is_removed():
    own = [{"role": role, "content": text} for role, text in [("system", "A."), ("system", "B."), ("developer", "C.")]]
    sent = written(CHAT, {"messages": [*own, USER]}, lambda _: "A.\n\nC.\nD.")
    assert sent["messages"] == [own[0], {"role": "developer", "content": "C.\nD."}, USER]
    sent = written(RESPONSES, {"instructions": "Z.", "input": [own[2], USER]}, lambda text: text.replace("Z", "Y"))
    assert (sent["instructions"], sent["input"]) == ("Y.", [own[2], USER])

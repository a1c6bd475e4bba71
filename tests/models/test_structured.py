from typing import Annotated, Literal

from trinity.core.data import compact
from trinity.core.schemas import list_of, object_of, one_of, text_of
from trinity.models.structured import AuthorReply, chosen, sized


class Item(AuthorReply):
    name: Annotated[str, sized(1, 9, choices="names")]
    kind: Literal["a", "b"]


class Items(AuthorReply):
    items: Annotated[list[Item], sized(0, "most")]
    step: Annotated[str, chosen("steps")]
    sure: bool


def test_a_replys_schema_has_its_bounds_and_no_titles_or_references():
    item = object_of(name=text_of(9), kind=one_of("ab"))
    whole = object_of(items=list_of(item, 0, 3), step=one_of(["1.1"]), sure={"type": "boolean"})
    assert compact(Items.within(most=3, steps={"1.1": ...}, names=None).schema) == compact(whole)
    assert Item.within(names=["x"]).schema["properties"]["name"] == one_of("x")


def test_a_reply_is_typed_and_can_be_quoted_back_as_it_was_written():
    reply = Item.within(names=None).parse({"kind": "a", "name": "x"})
    assert (reply.name, list(reply.as_written)) == ("x", ["kind", "name"])

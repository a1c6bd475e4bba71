"""Modules, and the harness that they make together."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from pydantic import Field, JsonValue

from trinity.core.data import JsonObject, Record, digest

BARE = "bare"

Kind = Literal["perception", "memory", "inference", "planning", "orchestration", "loop"]
Hook = Literal["advise", "tool", "veto", "prompt"]
Input = Literal["observation", "action_schema", "last_action", "history", "proposal", "query", "images"]


class Example(Record):
    """A call that the function must get right before the module is tried."""

    #: Images are given by their hashes.
    inputs: JsonObject
    carry: JsonValue = None
    output: JsonValue = None


class Module(Record):
    #: It becomes part of a file's name.
    id: str = Field(pattern=r"^[\w()-]{0,60}$")
    version: int = 1
    kind: Kind
    #: "advise" runs before each action and its output is shown to the actor; "tool" runs when the actor calls it;
    #: "veto" runs on a proposed action, and its output is the reason to refuse it; "prompt" has no function. An output
    #: of None means nothing to say.
    hook: Hook
    description: str
    #: The node that installed it.
    node: str = ""
    #: For a fork, the id of the inherited module whose place it takes.
    forked_from: str | None = None
    #: Added to the actor's system prompt.
    prompt: str = ""
    inputs: tuple[Input, ...] = ()
    source: str = ""
    #: Handed to the function as `inputs["parameters"]`.
    parameters: JsonObject = Field(default_factory=dict)
    examples: tuple[Example, ...] = ()

    @cached_property
    def behaviour(self) -> str:
        """A hash of what the module does, wherever it was installed."""
        deciding = {"id", "kind", "hook", "prompt", "inputs", "source", "parameters"}
        return digest(self.model_dump(include=deciding | {"description"} if self.hook == "tool" else deciding))

    @property
    def always_shows(self) -> bool:
        """Whether the module appears in the actor's prompt even when its function returns nothing."""
        return bool(self.prompt) or self.hook == "tool"


class Harness(Record):
    modules: tuple[Module, ...] = ()

    @cached_property
    def id(self) -> str:
        return digest([module.behaviour for module in self.modules])[:12] if self.modules else BARE

    @property
    def label(self) -> str:
        return " + ".join(module.id for module in self.modules) or BARE

    def find(self, module_id: str) -> Module | None:
        return next((module for module in self.modules if module.id == module_id), None)

    def replaced_by(self, module: Module) -> list[Module]:
        """The modules that `module` would replace: its earlier version, and the one it was forked from."""
        return [each for each in self.modules if each.id in (module.id, module.forked_from)]

    def with_module(self, module: Module) -> "Harness":
        others = [each for each in self.modules if each not in self.replaced_by(module)]
        return Harness(modules=tuple(sorted([*others, module], key=lambda each: each.id)))

    def with_skill(self, text: str) -> "Harness":
        """Add a skill (notes on using a harness at one task) as a prompt module, under an id that no author can use."""
        skill = Module(id="(skill)", kind="orchestration", hook="prompt", description="", prompt=text)
        return self.with_module(skill) if text else self

    def without(self, module: Module) -> "Harness":
        return Harness(modules=tuple(each for each in self.modules if each != module))


def module_files(harnesses: Iterable[Harness]) -> dict[str, bytes]:
    """Map a relative file path to the source of each module."""
    modules = [module for harness in harnesses for module in harness.modules if module.source]
    return {f"modules/{module.id}-{module.behaviour[:8]}.py": module.source.encode() for module in modules}

"""What a harness is made of: modules, a system prompt, tool descriptions and solved examples."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import compress
from typing import Any, Literal, Self

from pydantic import Field, JsonValue

from trinity.core.data import JsonObject, Record, digest
from trinity.harness.examples import ExampleBank
from trinity.harness.hooks import HOOKS, Hook, Phase
from trinity.harness.templates import PromptChange, Template

#: The id of the empty harness, and the id of the module that holds a skill.
BARE, SKILL = "bare", "(skill)"
#: The name of the part that is the system prompt, and the prefix of the name of a tool's description.
SYSTEM_PROMPT, TOOL = "system prompt", "tool "
#: How a harness's label names its parts other than modules.
REWORDINGS = (SYSTEM_PROMPT, "tool descriptions")

Kind = Literal["perception", "memory", "inference", "planning", "orchestration", "loop"]
#: The inputs of the paper.
BasicInput = Literal["observation", "action_schema", "last_action", "history", "proposal", "query", "images"]
Input = Literal[BasicInput, "reply", "problem", "messages", "ask", "examples", "fitted"]


class HashedRecord(Record):
    """A record that caches a hash of its own fields."""

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a validated copy. Pydantic's own would keep the cached hash."""
        return type(self).model_validate(
            {name: getattr(self, name) for name in type(self).model_fields} | {**(update or {})}
        )


class Example(Record):
    """A test case that a module's author gives. The module must pass it before it is tried."""

    #: Images are given by their hashes.
    inputs: JsonObject
    carry: JsonValue = None
    output: JsonValue = None


class Module(HashedRecord):
    """A function `run(inputs, carry)` that runs in the sandbox, or a text for the system prompt, or both."""

    #: The id becomes part of a file name.
    id: str = Field(pattern=r"^[\w()-]{0,60}$")
    version: int = 1
    kind: Kind
    #: When the function runs, and what is done with its output. See `hooks.py`.
    hook: Hook
    description: str
    #: The node of the capability tree at which it was added.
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
        """A hash of the fields that decide what the module does. Only a tool's description reaches the model."""
        deciding = {"id", "kind", "hook", "prompt", "inputs", "source", "parameters"}
        return digest(self.model_dump(include=deciding | {"description"} if self.when == "query" else deciding))

    @property
    def when(self) -> Phase:
        return HOOKS[self.hook].when

    @property
    def always_shows(self) -> bool:
        """Whether the module appears in the actor's prompt even when its function returns nothing."""
        return bool(self.prompt) or self.when == "query"

    @property
    def asks(self) -> bool:
        return "ask" in self.inputs

    @property
    def reads_examples(self) -> bool:
        return "examples" in self.inputs or "fitted" in self.inputs

    @property
    def calls_host(self) -> bool:
        """Whether it declares an input that `host_calls.py` serves."""
        return self.asks or self.reads_examples


class Harness(HashedRecord):
    """What stands between an agent and its model. The empty harness changes no request."""

    modules: tuple[Module, ...] = ()
    #: Replaces the agent's own system prompt, unless it is None.
    system_prompt: str | None = Field(default=None, exclude_if=lambda text: text is None)
    #: For the user's own agent: the text of its prompt's template, of which `system_prompt` is an edited copy. All
    #: harnesses of one search have the same, so it is not part of the id.
    own_prompt: str | None = Field(default=None, exclude_if=lambda text: text is None)
    #: New descriptions, by "tool" or "tool.argument".
    tool_descriptions: dict[str, str] = Field(default_factory=dict, exclude_if=lambda texts: not texts)
    #: What a module's `examples` searches, and its `fit` learns from.
    examples: ExampleBank | None = Field(default=None, exclude_if=lambda bank: bank is None, repr=False)

    @cached_property
    def id(self) -> str:
        parts: list[object] = [module.behaviour for module in self.modules]
        parts += [[self.system_prompt, self.tool_descriptions]] if self.rewords else []
        parts += [self.examples.id] if self.examples and self.searches_examples else []
        return digest(parts)[:12] if parts else BARE

    @property
    def is_bare(self) -> bool:
        return self.id == BARE

    @property
    def rewords(self) -> bool:
        """Whether it changes the agent's own prompt or tools."""
        return self.system_prompt is not None or bool(self.tool_descriptions)

    @property
    def searches_examples(self) -> bool:
        return any(module.reads_examples for module in self.modules)

    @property
    def has_code(self) -> bool:
        return any(module.source for module in self.modules)

    @property
    def label(self) -> str:
        texts = compress(REWORDINGS, [self.system_prompt is not None, self.tool_descriptions])
        return " + ".join([*texts, *(module.id for module in self.modules)]) or BARE

    @cached_property
    def prompt_change(self) -> PromptChange | None:
        """The edits to the prompt of the user's own agent. None if there are none, or the prompt is replaced whole."""
        if self.system_prompt is None or self.own_prompt is None:
            return None
        return PromptChange(Template(text=self.own_prompt or "{{variable 1}}"), self.system_prompt)

    def edited_prompt(self, own: str) -> str | None:
        """Return the agent's `own` system prompt with this harness's change, or None if an edit no longer applies."""
        if self.prompt_change:
            return self.prompt_change.apply(own)
        return own if self.system_prompt is None else self.system_prompt

    def system_for(self, own: str) -> str:
        """Return the system prompt that the model gets in place of the agent's `own`, before any module adds to it."""
        return own if (edited := self.edited_prompt(own)) is None else edited

    def modules_at(self, *phases: Phase) -> list[Module]:
        """Return the modules that run in any of these phases."""
        return [module for module in self.modules if module.when in phases]

    def find(self, module_id: str) -> Module | None:
        return next((module for module in self.modules if module.id == module_id), None)

    def with_module(self, module: Module) -> "Harness":
        """Add a module. It replaces its own earlier version, and the module that it was forked from."""
        others = [each for each in self.modules if each.id not in (module.id, module.forked_from)]
        return self.model_copy(update={"modules": sorted([*others, module], key=lambda each: each.id)})

    def with_skill(self, text: str) -> "Harness":
        """Add a skill (notes on using a harness at one task) as a prompt module, under an id that no author can use."""
        skill = Module(id=SKILL, kind="orchestration", hook="prompt", description="", prompt=text)
        return self.with_module(skill) if text else self

    def without_skill(self) -> "Harness":
        return self.without(skill) if (skill := self.find(SKILL)) else self

    def without(self, module: Module) -> "Harness":
        return self.model_copy(update={"modules": [each for each in self.modules if each != module]})


def module_files(harnesses: Iterable[Harness]) -> dict[str, bytes]:
    """Map a relative file path to the source of each module."""
    modules = [module for harness in harnesses for module in harness.modules if module.source]
    return {f"modules/{module.id}-{module.behaviour[:8]}.py": module.source.encode() for module in modules}


#: A harness can be taken apart into named parts, so that one candidate's change can be applied to another, or undone.
HarnessParts = dict[str, str | Module]


def parts_of(harness: Harness) -> HarnessParts:
    """Name each part. A module is named by its id, which holds no space and so cannot clash with the other names."""
    parts: HarnessParts = {} if harness.system_prompt is None else {SYSTEM_PROMPT: harness.system_prompt}
    parts |= {TOOL + name: text for name, text in harness.tool_descriptions.items()}
    return parts | {module.id: module for module in harness.modules}


def harness_of(parts: Mapping[str, str | Module | None], examples: ExampleBank | None) -> Harness:
    """Assemble a harness. It gets the examples only if a module reads them."""
    modules = sorted((each for each in parts.values() if isinstance(each, Module)), key=lambda each: each.id)
    texts = {name: text for name, text in sorted(parts.items()) if isinstance(text, str)}
    return Harness(
        modules=tuple(modules),
        system_prompt=texts.pop(SYSTEM_PROMPT, None),
        tool_descriptions={name.removeprefix(TOOL): text for name, text in texts.items()},
        examples=examples if any(module.reads_examples for module in modules) else None,
    )


def changed_parts(old: Harness, new: Harness) -> list[str]:
    before, after = parts_of(old), parts_of(new)
    return [name for name in before | after if _effect(before.get(name)) != _effect(after.get(name))]


def patched(target: Harness, old: Harness, new: Harness) -> Harness | None:
    """Make the change from `old` to `new` in `target`. Return None if `target` has changed one of the same parts."""
    changed = changed_parts(old, new)
    if {*changed} & {*changed_parts(old, target)}:
        return None
    return harness_of(
        parts_of(target) | {name: parts_of(new).get(name) for name in changed}, target.examples or new.examples
    )


def describe_change(old: Harness, new: Harness) -> str:
    before, after = parts_of(old), parts_of(new)
    verbs = {name: "remove" if name not in after else "revise" if name in before else "add" for name in before | after}
    return ", ".join(f"{verbs[name]} {name}" for name in changed_parts(old, new))


def text_of_part(part: str | Module | None) -> str:
    return f"{part.prompt}\n{part.source}".strip() if isinstance(part, Module) else part or ""


def _effect(part: str | Module | None) -> str | None:
    return part.behaviour if isinstance(part, Module) else part

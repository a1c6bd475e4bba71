"""What a harness is made of: modules, a system prompt, tool descriptions, solved examples and a policy."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, Literal, Self

from pydantic import Field, JsonValue

from trinity.core.data import JsonObject, Record, digest, legible
from trinity.core.text import clip, one_line
from trinity.harness.examples import ExampleBank
from trinity.harness.hooks import HOOKS, Hook, Phase
from trinity.harness.members import OWN
from trinity.harness.policies import Policy
from trinity.harness.prompt_changes import PromptChange
from trinity.harness.templates import VARIABLE, Template

#: The id of the empty harness, and the id of the module that holds a skill.
BARE, SKILL = "bare", "(skill)"
#: The name of the part that is the system prompt, and the prefix of the name of a tool's description.
SYSTEM_PROMPT, TOOL = "system prompt", "tool "
#: The name of the part that is the policy. As a part it is JSON text.
POLICY = "model policy"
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


class Site(Record):
    """One kind of call that the user's own agent makes: a model, a prompt template and a set of tools."""

    #: From 1, with the trained sites first.
    number: int = 1
    trained: bool = False
    template: Template
    #: It has no system prompt, so the template is that of its first message.
    in_message: bool = False
    #: Its prompt has too little fixed text to be known by, so it takes any prompt that no other site has.
    any_prompt: bool = False
    #: The model names that it asks for. With none, any.
    models: tuple[str, ...] = ()
    #: Whether the actor answered it in training.
    uses_actor: bool = True
    #: The names of its tools. None if they change wholly from case to case.
    tools: tuple[str, ...] | None = ()

    @cached_property
    def fixed_chars(self) -> int:
        return len(VARIABLE.sub("", self.template.text).strip())

    @property
    def label(self) -> str:
        tools = (
            "varying tools" if self.tools is None else f"tools {', '.join(self.tools)}" if self.tools else "no tools"
        )
        text = legible(clip(one_line(self.template.text), 120))
        prompt = f"no system prompt, first message {text}" if self.in_message else f"prompt {text}"
        return f"model {' or '.join(self.models) or 'unknown'}, {clip(tools, 80)}, {prompt}"

    def allows_tools(self, names: Sequence[str]) -> bool:
        """An agent may offer more or fewer tools from call to call, so one in common is enough."""
        return self.tools is None or not (self.tools or names) or bool({*self.tools} & {*names})


def listing(sites: Iterable[Site]) -> str:
    """A line for each site, each after a line break."""
    return "".join(f"\n  {site.number}. {site.label}{' (trained)' * site.trained}" for site in sites)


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
    #: The node of the capability tree whose capability it serves.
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
    #: The members of the pool that it may choose or ask.
    models: tuple[str, ...] = Field(default=(), exclude_if=lambda names: not names)
    #: The number of the call site that it belongs to.
    site: int = Field(default=1, exclude_if=lambda number: number == 1)

    @property
    def name(self) -> str:
        """Its name among a harness's parts. Two sites may each have a module of one id."""
        return name_at(self.site, self.id)

    @cached_property
    def behaviour(self) -> str:
        """A hash of the fields that decide what the module does. Only a tool's description reaches the model."""
        deciding = {"id", "kind", "hook", "prompt", "inputs", "source", "parameters", "site", "models"}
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
    """What stands between an agent and its model. The empty harness changes no request.

    Each module names its call site. The prompt, the tool descriptions and the policy here are those of site 1.
    """

    modules: tuple[Module, ...] = ()
    #: Replaces the agent's own system prompt, unless it is None.
    system_prompt: str | None = Field(default=None, exclude_if=lambda text: text is None)
    #: For the user's own agent: the text of its prompt's template, of which `system_prompt` is an edited copy. All
    #: harnesses of one search have the same, so it is not part of the id.
    own_prompt: str | None = Field(default=None, exclude_if=lambda text: text is None)
    #: New descriptions, by "tool" or "tool.argument".
    tool_descriptions: dict[str, str] = Field(default_factory=dict, exclude_if=lambda texts: not texts)
    #: Which members of the pool answer. With None, the agent's own model does.
    policy: Policy | None = Field(default=None, exclude_if=lambda policy: policy is None)
    #: What a module's `examples` searches, and its `fit` learns from.
    examples: ExampleBank | None = Field(default=None, exclude_if=lambda bank: bank is None, repr=False)
    #: The prompts, tool descriptions and policies of further sites, by their number.
    site_texts: dict[int, "Harness"] = Field(default_factory=dict, exclude_if=lambda texts: not texts)
    #: For the user's own agent: all its call sites. With none, every call is of site 1. All harnesses of one search
    #: have the same, so they are not part of the id.
    sites: tuple[Site, ...] = Field(default=(), exclude_if=lambda sites: not sites, repr=False)

    @cached_property
    def id(self) -> str:
        parts: list[object] = [module.behaviour for module in self.modules]
        parts += [[self.system_prompt, self.tool_descriptions]] if self._rewords_first_site else []
        parts += [self.policy.as_json()] if self.policy else []
        parts += [[number, texts.id] for number, texts in sorted(self.site_texts.items())]
        parts += [self.examples.id] if self.examples and self.searches_examples else []
        return digest(parts)[:12] if parts else BARE

    @property
    def is_bare(self) -> bool:
        return self.id == BARE

    @property
    def rewords(self) -> bool:
        """Whether it changes the agent's own prompt or tools."""
        return self._rewords_first_site or any(each.rewords for each in self.site_texts.values())

    @property
    def _rewords_first_site(self) -> bool:
        return self.system_prompt is not None or bool(self.tool_descriptions)

    @property
    def searches_examples(self) -> bool:
        return any(module.reads_examples for module in self.modules)

    @cached_property
    def members(self) -> tuple[str, ...]:
        """The models that it may call, at any site, beside the agent's own."""
        names = {name for each in (self, *self.site_texts.values()) if each.policy for name in each.policy.members}
        return tuple(sorted(names.union(*(module.models for module in self.modules)) - {OWN}))

    @property
    def uses_pool(self) -> bool:
        return bool(self.members) or any(each.policy for each in (self, *self.site_texts.values()))

    @property
    def has_code(self) -> bool:
        return any(module.source for module in self.modules)

    @property
    def label(self) -> str:
        texts = compress(REWORDINGS, [self.system_prompt is not None, self.tool_descriptions])
        further = (name_at(number, each.label) for number, each in self.site_texts.items())
        policy = [f"{POLICY} ({self.policy.label})"] if self.policy else []
        return " + ".join([*texts, *policy, *further, *(module.name for module in self.modules)]) or BARE

    @property
    def site_numbers(self) -> list[int]:
        """The sites that have a part."""
        first = [1] if self._rewords_first_site or self.policy else []
        return sorted({*first, *self.site_texts, *(module.site for module in self.modules)})

    def at_site(self, number: int) -> "Harness":
        """Return one site's parts, as a harness of their own."""
        if number == 1 and self.site_numbers in ([], [1]):
            return self
        texts = self if number == 1 else self.site_texts.get(number, Harness())
        modules = [each.model_copy(update={"site": 1}) for each in self.modules if each.site == number]
        examples = self.examples if any(module.reads_examples for module in modules) else None
        return texts.model_copy(update={"modules": modules, "examples": examples, "site_texts": {}, "sites": ()})

    def with_site(self, number: int, own: "Harness") -> "Harness":
        """Undo `at_site`: put the parts of `own` in place of one site's."""
        parts = {name: part for name, part in parts_of(self).items() if site_in(name)[0] != number}
        for name, part in parts_of(own.at_site(1)).items():
            parts[name_at(number, name)] = part if isinstance(part, str) else part.model_copy(update={"site": number})
        return harness_of(parts, own.examples or self.examples)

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

    def find(self, name: str) -> Module | None:
        return next((module for module in self.modules if module.name == name), None)

    def with_module(self, module: Module) -> "Harness":
        """Add a module. It replaces its own earlier version, and the module that it was forked from."""
        replaced = (module.id, module.forked_from)
        others = [each for each in self.modules if each.site != module.site or each.id not in replaced]
        return self.model_copy(update={"modules": sorted([*others, module], key=lambda each: each.name)})

    def with_policy(self, policy: Policy | None, site: int = 1) -> "Harness":
        """Put a policy in place of one site's."""
        texts = self.site_texts | {site: self.site_texts.get(site, Harness()).model_copy(update={"policy": policy})}
        further = {number: each for number, each in texts.items() if not each.is_bare}
        return self.model_copy(update={"policy": policy} if site == 1 else {"site_texts": further})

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


def name_at(site: int, name: str) -> str:
    """The name of a site's part among those of the whole harness."""
    return name if site == 1 else f"{name} at site {site}"


def site_in(name: str) -> tuple[int, str]:
    """Undo `name_at`."""
    found = re.fullmatch(r"(.*) at site (\d+)", name)
    return (int(found[2]), found[1]) if found else (1, name)


def parts_of(harness: Harness) -> HarnessParts:
    """Name each part. A module is named by its id, which holds no space and so cannot clash with the other names."""
    parts: HarnessParts = {} if harness.system_prompt is None else {SYSTEM_PROMPT: harness.system_prompt}
    parts |= {TOOL + name: text for name, text in harness.tool_descriptions.items()}
    parts |= {POLICY: harness.policy.model_dump_json(indent=1)} if harness.policy else {}
    for number, texts in harness.site_texts.items():
        parts |= {name_at(number, name): text for name, text in parts_of(texts).items()}
    return parts | {module.name: module for module in harness.modules}


def harness_of(parts: Mapping[str, str | Module | None], examples: ExampleBank | None) -> Harness:
    """Assemble a harness. It gets the examples only if a module reads them."""
    modules = sorted((each for each in parts.values() if isinstance(each, Module)), key=lambda each: each.name)
    by_site = defaultdict[int, dict[str, str]](dict)
    for (number, name), text in sorted((site_in(name), text) for name, text in parts.items() if isinstance(text, str)):
        by_site[number][name] = text
    texts = by_site.pop(1, {})
    return Harness(
        modules=tuple(modules),
        system_prompt=texts.pop(SYSTEM_PROMPT, None),
        policy=json.loads(texts.pop(POLICY, "null")),
        tool_descriptions={name.removeprefix(TOOL): text for name, text in texts.items()},
        examples=examples if any(module.reads_examples for module in modules) else None,
        site_texts={number: harness_of(own, None) for number, own in by_site.items()},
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

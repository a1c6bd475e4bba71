"""A harness as named parts, so that one candidate's change can be applied to another, or undone."""

from collections.abc import Mapping

from trinity.harness.examples import ExampleBank
from trinity.harness.module import Harness, Module

SYSTEM_PROMPT, TOOL = "system prompt", "tool "
HarnessParts = dict[str, str | Module]


def parts_of(harness: Harness) -> HarnessParts:
    """A module goes by its id, which cannot hold a space as the other names do."""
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
    """Make the change from `old` to `new` in `target`. None if `target` has changed one of the same parts."""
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

"""A change as an author writes it down, and the harness that results."""

from typing import Annotated, Literal, get_args

from trinity.core.data import parse_json
from trinity.core.files import PLAIN_NAME
from trinity.harness.hooks import Hook
from trinity.harness.module import Harness, Input, Kind, Module
from trinity.harness.patches import SYSTEM_PROMPT, TOOL, harness_of, parts_of
from trinity.harness.starters import starters
from trinity.models.structured import AuthorReply, chosen, sized

_TEXT_CHARS = 50_000
LookTool = Literal["episode", "candidate", "agent", "find", "examples", "starter"]


class Look(AuthorReply):
    tool: LookTool
    argument: Annotated[str, sized(0, 2000)]


class PromptEdit(AuthorReply):
    old: Annotated[str, sized(0, _TEXT_CHARS)]
    new: Annotated[str, sized(0, _TEXT_CHARS)]


class ToolWording(AuthorReply):
    name: Annotated[str, sized(1, 200)]
    description: Annotated[str, sized(1, 4000)]


class DraftModule(AuthorReply):
    id: Annotated[str, sized(1, 40)]
    kind: Kind
    hook: Hook
    description: Annotated[str, sized(1, 400)]
    prompt: Annotated[str, sized(0, _TEXT_CHARS)]
    inputs: Annotated[list[Input], sized(0, len(get_args(Input)))]
    source: Annotated[str, sized(0, "code_chars")]


class StarterUse(AuthorReply):
    id: Annotated[str, sized(1, 40)]
    parameters: Annotated[str, sized(0, 400)]


class AuthorMove(AuthorReply):
    """One turn of the author. Every turn has this one schema, so that the provider's cache holds."""

    action: Literal["look", "try", "submit", "stop"]
    looks: Annotated[list[Look], sized(0, 10)]
    summary: Annotated[str, sized(0, 400)]
    base: Annotated[str, chosen("bases")]
    system_prompt: Annotated[str, sized(0, _TEXT_CHARS)]
    prompt_edits: Annotated[list[PromptEdit], sized(0, 20)]
    tool_descriptions: Annotated[list[ToolWording], sized(0, 50)]
    starters: Annotated[list[StarterUse], sized(0, 5)]
    modules: Annotated[list[DraftModule], sized(0, 5)]
    remove: Annotated[list[Annotated[str, sized(1, 200)]], sized(0, 20)]


def drafted(move: AuthorMove, base: Harness, own_prompt: str, node: str, *, offers_starters: bool) -> Harness:
    """Apply a move's changes to its base. Raises ValueError, saying what to mend."""
    parts = parts_of(base)
    for name in move.remove:
        if parts.pop(name, None) is None:
            raise ValueError(f"there is no part {name!r} to remove; there are: {', '.join(parts_of(base)) or 'none'}")
    if move.system_prompt or move.prompt_edits:
        parts[SYSTEM_PROMPT] = _edited(
            move.system_prompt or str(parts.get(SYSTEM_PROMPT, own_prompt)), move.prompt_edits
        )
    parts |= {TOOL + each.name: each.description for each in move.tool_descriptions}
    new = [_starter(each, offered=offers_starters) for each in move.starters] + [
        _module(each, base) for each in move.modules
    ]
    for module in new:
        earlier = base.find(module.id)
        parts[module.id] = module.model_copy(update={"node": node, "version": earlier.version + 1 if earlier else 1})
    return harness_of(parts, base.examples)


def _edited(prompt: str, edits: list[PromptEdit]) -> str:
    for edit in edits:
        if edit.old and (count := prompt.count(edit.old)) != 1:
            raise ValueError(f"the system prompt has {edit.old[:80]!r} {count} times, and an edit needs it once")
        prompt = prompt.replace(edit.old, edit.new) if edit.old else f"{prompt}\n{edit.new}".strip()
    return prompt


def _module(draft: DraftModule, base: Harness) -> Module:
    if not PLAIN_NAME.fullmatch(draft.id):
        raise ValueError("a module's id must start with a letter, and hold only a-z, 0-9 and _")
    if "images" in draft.inputs and draft.kind != "perception":
        raise ValueError('only a perception module may ask for "images"')
    if draft.hook == "prompt" and not draft.prompt.strip():
        raise ValueError(f'{draft.id}: the hook "prompt" needs a prompt')
    earlier = base.find(draft.id)
    own = {"inputs": sorted({*draft.inputs}), "source": draft.source if draft.source.strip() else ""}
    return Module.model_validate(draft.model_dump() | own | {"parameters": earlier.parameters if earlier else {}})


def _starter(use: StarterUse, *, offered: bool) -> Module:
    starter = next((each for each in starters() if each.module.id == use.id and offered), None)
    if starter is None:
        raise ValueError(f"there is no starter {use.id!r}")
    given, defaults = parse_json(use.parameters.strip() or "{}"), starter.module.parameters
    if not isinstance(given, dict) or given.keys() - defaults.keys():
        raise ValueError(f"the parameters of {use.id} must be a JSON object of: {', '.join(defaults) or 'nothing'}")
    return starter.module.model_copy(update={"parameters": defaults | given})

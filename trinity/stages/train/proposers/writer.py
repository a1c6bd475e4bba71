"""A proposer that writes a module: it installs a new one, revises one of the node's own, or forks an inherited one."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, get_args

from trinity.core.data import JsonObject, parse_json
from trinity.core.files import PLAIN_NAME
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.harness.hooks import MAX_NOTE_CHARS, TOOL_CALLS_PER_STEP, BasicHook
from trinity.harness.module import BasicInput, Example, Kind, Module
from trinity.ledger.records.episodes import Episode
from trinity.ledger.records.training import ChangeKind, Proposal
from trinity.models.structured import AuthorReply, chosen, sized
from trinity.runtime.context import Context
from trinity.stages.evidence import Evidence, failures
from trinity.stages.train.proposers.proposals import MOST_QUOTES, REJECTIONS_SHOWN, Brief

_LEAST_EXAMPLES, _MOST_EXAMPLES = 2, 6
_MODULES_SHOWN, _TASKS_SHOWN, _TRIALS_SHOWN = 8, 12, 3
_DESCRIPTION_CHARS, _PROMPT_CHARS, _EXAMPLE_CHARS = 400, 2000, 4000


class WrittenExample(AuthorReply):
    step: Annotated[str, chosen("example_steps")]
    text: Annotated[str, sized(0, _EXAMPLE_CHARS)]
    more: Annotated[str, sized(0, _EXAMPLE_CHARS)]
    output: Annotated[str, sized(0, MAX_NOTE_CHARS)]


class WrittenModule(AuthorReply):
    steps: Annotated[list[Annotated[str, chosen("steps")]], sized(1, MOST_QUOTES)]
    change: Annotated[ChangeKind, chosen("changes")]
    base: Annotated[str, chosen("bases")]
    id: Annotated[str, sized(1, 40)]
    kind: Kind
    hook: BasicHook
    description: Annotated[str, sized(1, _DESCRIPTION_CHARS)]
    prompt: Annotated[str, sized(0, _PROMPT_CHARS)]
    inputs: Annotated[list[BasicInput], sized(0, len(get_args(BasicInput)))]
    source: Annotated[str, sized(0, "code_chars")]
    examples: Annotated[list[WrittenExample], sized(0, _MOST_EXAMPLES)]


async def write(context: Context, address: Address, brief: Brief) -> AsyncIterator[tuple[Address, Proposal]]:
    """Yield up to `module_attempts` proposals, if the author writes code."""
    for attempt in range(1, context.project.training.module_attempts + 1) if context.project.author_codes else ():
        if (proposal := await _attempt(context, here := address.at(module=attempt), brief)) is None:
            return
        yield here, proposal


async def _attempt(context: Context, address: Address, brief: Brief) -> Proposal | None:
    """Ask for one module, with a prompt of bounded size. Return None if the author gave no usable answer."""
    project = context.project
    last = brief.rejections[-1] if brief.rejections else None
    tried = failures(last.episodes)[:_TRIALS_SHOWN] if last else []
    evidence = Evidence(
        [*tried, *brief.episodes], project.authoring.evidence_chars, exact=True, images=project.images_for("author")
    )
    editable = _editable(brief, project.authoring.code_chars)
    prompt = render(
        __package__,
        "write",
        brief=brief,
        tasks=brief.tasks[:_TASKS_SHOWN],
        editable=editable,
        others=[module for module in brief.harness.modules if module not in editable][:_MODULES_SHOWN],
        evidence=evidence.text,
        tried=len(tried),
        rejections=brief.rejections[-REJECTIONS_SHOWN:],
        project=project,
        note_chars=MAX_NOTE_CHARS,
        tool_calls=TOOL_CALLS_PER_STEP,
    )
    wanted = WrittenModule.within(
        steps=evidence.quotes,
        example_steps=["", *evidence.quotes],
        changes=["install", "revise", "fork"] if editable else ["install"],
        bases=["", *(module.id for module in editable)],
        code_chars=project.authoring.code_chars,
    ).then(partial(_proposal, brief, evidence))
    return await context.authors.ask(
        address, "author", prompt, wanted, images=evidence.images, purpose="write a module"
    )


def _editable(brief: Brief, chars: int) -> list[Module]:
    """The modules whose source is shown: first those that spoke in the episodes, while there is room."""
    heard = {name for episode in brief.episodes for name in episode.speakers}
    shown: list[Module] = []
    for module in sorted(brief.harness.modules, key=lambda each: (each.id not in heard, not brief.owns(each))):
        if len(shown) < _MODULES_SHOWN and sum(len(each.source + each.prompt) for each in shown) < chars:
            shown.append(module)
    return shown


def _proposal(brief: Brief, evidence: Evidence, answer: WrittenModule) -> Proposal:
    """Turn a reply into a proposal. Raises ValueError if it contradicts itself or the harness."""
    base = _base(brief, answer)
    if answer.hook == "prompt":
        if not answer.prompt.strip() or answer.source.strip() or answer.examples:
            raise ValueError('the hook "prompt" takes a prompt, and no source and no examples')
    elif not answer.source.strip() or len(answer.examples) < _LEAST_EXAMPLES:
        raise ValueError(f"a module needs a source and {_LEAST_EXAMPLES} to {_MOST_EXAMPLES} examples")
    if "images" in answer.inputs and answer.kind != "perception":
        raise ValueError('only a perception module may ask for "images"')
    module = Module(
        **answer.model_dump(include={"id", "kind", "hook", "description", "prompt"}),
        source=answer.source if answer.source.strip() else "",
        inputs=tuple(sorted(set(answer.inputs))),
        examples=tuple(_example(evidence, each) for each in answer.examples),
        parameters=base.parameters if base else {},
        forked_from=base and (base.id if answer.change == "fork" else base.forked_from),
    )
    return brief.propose(answer.change, module, evidence.resolve(answer.steps))


def _base(brief: Brief, answer: WrittenModule) -> Module | None:
    change, name, base = answer.change, answer.id, brief.harness.find(answer.base)
    if not PLAIN_NAME.fullmatch(name):
        raise ValueError("the id must start with a letter, and hold only a-z, 0-9 and _")
    if change == "revise" and not (base and brief.owns(base) and name == base.id):
        raise ValueError('"revise" takes one of this node\'s own modules as both "base" and "id"')
    if change == "fork" and (base is None or brief.owns(base)):
        raise ValueError('"fork" takes an inherited module as "base"')
    if change != "revise" and brief.harness.find(name):
        raise ValueError(f'the harness already has a module {name}; "{change}" takes a new id')
    return None if change == "install" else base


def _example(evidence: Evidence, example: WrittenExample) -> Example:
    try:
        more = parse_json(example.more.strip() or "{}")
    except ValueError as error:
        raise ValueError(f'an example\'s "more" is not valid JSON: {error}') from None
    if not isinstance(more, dict) or more.keys() - {*get_args(BasicInput), "carry"} or "images" in more:
        raise ValueError('an example\'s "more" must be an object of "carry" and of inputs other than "images"')
    inputs: dict[str, Any] = {
        "observation": {"text": "", "data": None, "images": []},
        "action_schema": {},
        "history": [],
    }
    if example.step:
        inputs = _inputs_at(*evidence.cited(example.step))
    if example.text:
        inputs["observation"]["text"] = example.text
    carry = more.pop("carry", None)
    return Example(inputs=inputs | more, carry=carry, output=example.output or None)


def _inputs_at(episode: Episode, number: int) -> JsonObject:
    *before, step = episode.steps[:number]
    return {
        "observation": step.observation.as_json(),
        "images": [*step.observation.images],
        "action_schema": [each.action_schema for each in [*before, step] if each.action_schema is not None][-1],
        "history": [{"text": each.observation.text, "action": each.decision.action} for each in before],
        "last_action": before[-1].decision.action if before else None,
        "proposal": step.decision.action,
    }

"""The author's replies. Each is one move, which may hold a change as the author writes it down."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from trinity.core.data import JsonObject, parse_json
from trinity.core.files import PLAIN_NAME
from trinity.core.text import clip
from trinity.harness.agent import DEFAULT_SYSTEM_PROMPT
from trinity.harness.hooks import MAX_NOTE_CHARS, Hook
from trinity.harness.members import OWN
from trinity.harness.module import (
    SYSTEM_PROMPT,
    TOOL,
    BasicInput,
    Example,
    Harness,
    Input,
    Kind,
    Module,
    harness_of,
    parts_of,
)
from trinity.harness.policies import SingleMember
from trinity.harness.starters import Starter
from trinity.ledger.records.episodes import Episode, Quote
from trinity.models.structured import AuthorReply, chosen, sized
from trinity.stages.evidence import transcript
from trinity.stages.train.proposers import ProposalRequest, ProposedChange
from trinity.stages.train.proposers.picker import MOST_QUOTES

LEAST_EXAMPLES, MOST_MODULE_EXAMPLES = 2, 6
_TEXT_CHARS, _EXAMPLE_CHARS, _QUOTE_CHARS, _FINDINGS_CHARS = 50_000, 4000, 2000, 2000


class PromptEdit(AuthorReply):
    old: Annotated[str, sized(0, _TEXT_CHARS)]
    new: Annotated[str, sized(0, _TEXT_CHARS)]


class ToolWording(AuthorReply):
    name: Annotated[str, sized(1, 200)]
    description: Annotated[str, sized(1, 4000)]


class DraftModule(AuthorReply):
    id: Annotated[str, sized(1, 40)]
    kind: Kind
    hook: Annotated[Hook, chosen("hooks")]
    description: Annotated[str, sized(1, 400)]
    prompt: Annotated[str, sized(0, _TEXT_CHARS)] = ""
    inputs: Annotated[tuple[Annotated[Input, chosen("inputs")], ...], sized(0, len(get_args(Input)))] = ()
    source: Annotated[str, sized(0, "code_chars")] = ""
    models: Annotated[tuple[Annotated[str, chosen("models")], ...], sized(0, 20)] = ()
    capability: Annotated[str, chosen("capabilities")] = ""

    def as_module(self, base: Harness) -> Module:
        if not PLAIN_NAME.fullmatch(self.id):
            raise ValueError("a module's id must start with a letter, and hold only a-z, 0-9 and _")
        if "images" in self.inputs and self.kind != "perception":
            raise ValueError('only a perception module may ask for "images"')
        if self.hook == "prompt" and not self.prompt.strip():
            raise ValueError(f'{self.id}: the hook "prompt" needs a prompt')
        earlier = base.find(self.id)
        tidied = {"inputs": sorted({*self.inputs}), "source": self.source if self.source.strip() else ""}
        written = self.model_dump(exclude={"capability"})
        return Module.model_validate(written | tidied | {"parameters": earlier.parameters if earlier else {}})


class StarterUse(AuthorReply):
    id: Annotated[str, sized(1, 40)]
    parameters: Annotated[str, sized(0, 400)] = ""
    capability: Annotated[str, chosen("capabilities")] = ""

    def as_module(self, offered: Sequence[Starter]) -> Module:
        if (module := next((each.module for each in offered if each.module.id == self.id), None)) is None:
            raise ValueError(f"there is no starter {self.id!r}")
        given, defaults = parse_json(self.parameters.strip() or "{}"), module.parameters
        if not isinstance(given, dict) or given.keys() - defaults.keys():
            raise ValueError(
                f"the parameters of {self.id} must be a JSON object of: {', '.join(defaults) or 'nothing'}"
            )
        return module.model_copy(update={"parameters": defaults | given})


class DraftExample(AuthorReply):
    step: Annotated[str, sized(0, 20)] = ""
    text: Annotated[str, sized(0, _EXAMPLE_CHARS)] = ""
    more: Annotated[str, sized(0, _EXAMPLE_CHARS)] = ""
    output: Annotated[str, sized(0, MAX_NOTE_CHARS)]

    def as_example(self, request: ProposalRequest) -> Example:
        try:
            more = parse_json(self.more.strip() or "{}")
        except ValueError as error:
            raise ValueError(f'an example\'s "more" is not valid JSON: {error}') from None
        if not isinstance(more, dict) or more.keys() - {*get_args(BasicInput), "carry"} or "images" in more:
            raise ValueError('an example\'s "more" must be an object of "carry" and of inputs other than "images"')
        inputs: dict[str, Any] = {
            "observation": {"text": "", "data": None, "images": []},
            "action_schema": {},
            "history": [],
        }
        if self.step:
            inputs = _inputs_at(*_cited(request, self.step))
        if self.text:
            inputs["observation"]["text"] = self.text
        carry = more.pop("carry", None)
        return Example(inputs=inputs | more, carry=carry, output=self.output or None)


class AuthorMove(AuthorReply):
    """One turn of the author. All turns of a conversation have one schema, so that the provider's cache holds."""

    findings: Annotated[str, sized(0, _FINDINGS_CHARS)] = ""
    action: Literal["look", "try", "submit", "stop"]
    #: The numbers of episodes.
    looks: Annotated[tuple[int, ...], sized(0, 10)] = ()
    python: Annotated[str, sized(0, "code_chars")] = ""
    summary: Annotated[str, sized(0, 400)] = ""

    @property
    def has_change(self) -> bool:
        return any(value for name, value in self if name not in {*AuthorMove.model_fields, "base"})

    def change(self, request: ProposalRequest, offered: Sequence[Starter]) -> ProposedChange:
        """The change that the move holds. Raises ValueError, with a message for the author."""
        raise NotImplementedError


class HarnessMove(AuthorMove):
    """A move whose change may add, replace and remove any parts of any earlier candidate."""

    base: Annotated[str, chosen("bases")] = ""
    system_prompt: Annotated[str, sized(0, _TEXT_CHARS)] = ""
    prompt_edits: Annotated[tuple[PromptEdit, ...], sized(0, 20)] = ()
    tool_descriptions: Annotated[tuple[ToolWording, ...], sized(0, 50)] = ()
    starters: Annotated[tuple[StarterUse, ...], sized(0, 5)] = ()
    modules: Annotated[tuple[DraftModule, ...], sized(0, 5)] = ()
    remove: Annotated[tuple[Annotated[str, sized(1, 200)], ...], sized(0, 20)] = ()
    #: The member of the pool that answers in place of the agent's own model.
    model: Annotated[str, chosen("models")] = ""

    def change(self, request: ProposalRequest, offered: Sequence[Starter]) -> ProposedChange:
        base = next((each for each in request.bases if str(each.number) == self.base), request.leader)
        parts = parts_of(base.harness)
        for name in self.remove:
            if parts.pop(name, None) is None:
                known = ", ".join(parts_of(base.harness)) or "none"
                raise ValueError(f"there is no part {name!r} to remove; there are: {known}")
        if self.system_prompt or self.prompt_edits:
            own = request.prompts[request.tasks[0].id]
            current = str(parts.get(SYSTEM_PROMPT, DEFAULT_SYSTEM_PROMPT if own is None else own))
            text = _edited(self.system_prompt or current, self.prompt_edits)
            parts[SYSTEM_PROMPT] = _in_place(request, text)
        parts |= {TOOL + each.name: each.description for each in self.tool_descriptions}
        harness = harness_of(parts, base.harness.examples)
        for starter in self.starters:
            harness = request.with_module(harness, starter.as_module(offered), starter.capability)
        for draft in self.modules:
            harness = request.with_module(harness, draft.as_module(base.harness), draft.capability)
        if self.model:
            harness = harness.with_policy(None if self.model == OWN else SingleMember(member=self.model))
        return ProposedChange(base, harness, self.summary)


class ModuleMove(AuthorMove):
    """A move whose change is one module for the leader, with quotes and examples as the paper asks."""

    starters: Annotated[tuple[StarterUse, ...], sized(0, 1)] = ()
    modules: Annotated[tuple[DraftModule, ...], sized(0, 1)] = ()
    steps: Annotated[tuple[Annotated[str, sized(1, 20)], ...], sized(0, MOST_QUOTES)] = ()
    examples: Annotated[tuple[DraftExample, ...], sized(0, MOST_MODULE_EXAMPLES)] = ()

    def change(self, request: ProposalRequest, offered: Sequence[Starter]) -> ProposedChange:
        if len(self.starters) + len(self.modules) != 1 or not self.steps:
            raise ValueError(f'a change needs one starter or one module, and 1 to {MOST_QUOTES} "steps"')
        leader = request.leader
        module = self.starters[0].as_module(offered) if self.starters else self._with_examples(request)
        evidence = tuple(
            Quote(
                episode=episode.address,
                step=number,
                text=clip(
                    transcript(episode, request.site, request.prompts.get(episode.task))[number - 1], _QUOTE_CHARS
                ),
            )
            for episode, number in (_cited(request, step) for step in dict.fromkeys(self.steps))
        )
        return ProposedChange(leader, request.with_module(leader.harness, module), self.summary, evidence)

    def _with_examples(self, request: ProposalRequest) -> Module:
        module = self.modules[0].as_module(request.leader.harness)
        if module.source and len(self.examples) < LEAST_EXAMPLES:
            raise ValueError(f"a module with a source needs {LEAST_EXAMPLES} to {MOST_MODULE_EXAMPLES} examples")
        examples = [each.as_example(request) for each in self.examples] if module.source else []
        return module.model_copy(update={"examples": examples})


def _edited(prompt: str, edits: Sequence[PromptEdit]) -> str:
    for edit in edits:
        if edit.old and (count := prompt.count(edit.old)) != 1:
            raise ValueError(f"the system prompt has {edit.old[:80]!r} {count} times, and an edit needs it once")
        prompt = prompt.replace(edit.old, edit.new) if edit.old else f"{prompt}\n{edit.new}".strip()
    return prompt


def _in_place(request: ProposalRequest, proposal: str) -> str:
    """Return the prompt that will be sent, so that the author's next edits start from that."""
    if (change := request.in_place(proposal)) is None:
        return proposal
    if change.left_out:
        raise ValueError(
            f"{change.left_out[0][:80]!r} would move, copy or relabel a variable part; keep the words next to it as "
            "they are, and put your text in a sentence of its own"
        )
    return change.text


def _cited(request: ProposalRequest, reference: str) -> tuple[Episode, int]:
    """Resolve a reference such as "3.1" to episode 3 and the step number 1. The host quotes it, so none is invented."""
    episodes = {str(number): each for number, (_, each) in enumerate(request.episodes, 1)}
    number, _, step = reference.partition(".")
    if (episode := episodes.get(number)) is None or step not in map(str, range(1, len(episode.steps) + 1)):
        raise ValueError(f'there is no step {reference!r}; name one by its episode and its number, such as "1.1"')
    request.show([episode])
    return episode, int(step)


def _inputs_at(episode: Episode, number: int) -> JsonObject:
    """What a module would have been given at one step of an episode."""
    *before, step = (each for each in episode.whole_steps()[:number] if each.site == episode.steps[number - 1].site)
    return {
        "observation": step.observation.as_json(),
        "images": [*step.observation.images],
        "action_schema": step.action_schema,
        "history": [{"text": each.observation.text, "action": each.decision.action} for each in before],
        "last_action": before[-1].decision.action if before else None,
        "proposal": step.decision.action,
    }

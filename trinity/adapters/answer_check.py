"""Showing a data set's case as the actor will see it, and proving that its scorer tells right from wrong."""

from pydantic import JsonValue

from trinity.adapters.environment import Environment
from trinity.adapters.guesses import stand_in
from trinity.core.data import JsonObject, legible
from trinity.core.driver import FREE_TEXT, Question
from trinity.core.errors import BadInput
from trinity.core.schemas import violation
from trinity.core.text import clip

_TRIED, _SHOWN_CHARS, _LONGEST_EXACT = 8, 600, 200


async def check_answers(environment: Environment, instances: list[JsonObject]) -> tuple[list[str], list[str]]:
    """Return lines to show, and warnings. Raises BadInput if a right answer loses or wrong ones win."""
    instances, options = instances[:_TRIED], environment.task.options
    answers = [await environment.reference_answer(each) for each in instances]
    async with environment.session(options, instances[0]) as session:
        seen, schema = session.observation, session.action_schema
    shown = ["The actor sees:", *(f"  | {line}" for line in clip(seen.text, _SHOWN_CHARS).splitlines())]
    shown += [f"  | (and {len(seen.images)} images)"] * bool(seen.images)
    shown += ["It replies freely." if schema == FREE_TEXT else f"It replies in JSON: {clip(legible(schema), 200)}"]
    own = [await _wins(environment, *pair) for pair in zip(instances, answers, strict=True)]
    if None in own:
        return [*shown, "Its scorer cannot be tried without a model or a solution."], []
    if False in own:
        raise BadInput(
            f"the file's own answer {clip(legible(answers[own.index(False)]), 80)} loses. Mend options.scorer, or take "
            "the answer out of its cell with options.answer_pattern."
        )
    others = [(instances[0], each) for each in answers if each != answers[0]]
    others += [(each, answers[0]) for each, answer in zip(instances, answers, strict=True) if answer != answers[0]]
    wrong = [won for pair in others if (won := await _wins(environment, *pair)) is not None]
    if wrong and all(wrong):
        raise BadInput("other rows' answers win too, so any reply might. Mend options.scorer.")
    shown += [f"The answer {clip(legible(answers[0]), 80)} wins" + ", and another row's loses" * bool(wrong) + "."]
    is_long = sum(len(str(each)) > _LONGEST_EXACT for each in answers) > len(answers) / 2
    if is_long and options.get("scorer", "exact") in ("exact", "contains"):
        return shown, [
            'no reply will match such long answers. Set options.answer_pattern, or scorer = "judge" or "f1".'
        ]
    return shown, []


async def _wins(environment: Environment, instance: JsonObject, action: JsonValue) -> bool | None:
    """None if the action is not legal here, or a model would have to judge it."""
    asked = []

    async def note(question: Question) -> JsonValue:
        asked.append(question)
        return await stand_in(question)

    async with environment.session(environment.task.options, instance, note) as session:
        if action is None or violation(action, session.action_schema):
            return None
        won = (await session.step(action)).success
    return None if asked else won

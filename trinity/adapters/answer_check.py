"""Showing a data set's case as the actor will see it, and proving that a scorer tells right from wrong."""

from trinity.adapters.environment import Environment
from trinity.adapters.scorer_trial import ScorerTrial
from trinity.core.data import JsonObject, legible
from trinity.core.driver import FREE_TEXT
from trinity.core.errors import BadInput, TechnicalFailure
from trinity.core.text import clip

_TRIED, _SHOWN_CHARS, _LONGEST_EXACT = 8, 600, 200


async def show_case(environment: Environment, instance: JsonObject) -> list[str]:
    async with environment.session(environment.task.options, instance) as session:
        seen, schema = session.observation, session.action_schema
    return [
        "The actor sees:",
        *(f"  | {line}" for line in clip(seen.text, _SHOWN_CHARS).splitlines()),
        *[f"  | (and {len(seen.images)} images)"] * bool(seen.images),
        "It replies freely." if schema == FREE_TEXT else f"It replies in JSON: {clip(legible(schema), 200)}",
    ]


async def check_scorer(environment: Environment, instances: list[JsonObject]) -> tuple[str, list[str]]:
    """Return what was proved, and warnings. Raises BadInput if a right answer loses or wrong ones win."""
    instances, task = instances[:_TRIED], environment.task
    trials = []
    for instance, other in zip(instances, [*instances[1:], instances[0]], strict=True):
        try:
            trials.append(await environment.try_scorer(instance, other))
        except TechnicalFailure as failure:
            if not task.has_own_agent:
                raise
            # It may wait for something that only the agent does.
            trials.append(ScorerTrial(obstacle=str(failure)))
        if not trials[-1].replies:
            break
    proof, warnings = _verdict(trials, task.has_own_agent)
    if not task.has_own_agent and task.options.get("scorer", "exact") in ("exact", "contains"):
        answers = [await environment.reference_answer(each) for each in instances]
        if sum(len(str(each)) > _LONGEST_EXACT for each in answers) > len(answers) / 2:
            warnings += [
                'no reply will match such long answers. Set options.answer_pattern, or scorer = "judge" or "f1".'
            ]
    return proof, warnings


def _verdict(trials: list[ScorerTrial], has_own_agent: bool) -> tuple[str, list[str]]:
    option = "options.score" if has_own_agent else "options.scorer"
    replies, first = [reply for trial in trials for reply in trial.replies], trials[0]
    right, wrong = ([each for each in replies if (each.kind == "right") == wanted] for wanted in (True, False))
    lost = [each for each in right if not each.won]
    if lost and first.answer_must_win:
        raise BadInput(
            f"the file's own answer {lost[0].shown} loses. Fix {option}, or take the answer out of its cell with "
            "options.answer_pattern."
        )
    if not (telling := [each for each in wrong if each.kind != "empty"]):
        return f"Its scorer was not tried: {first.obstacle}.", []
    if all(each.won for each in telling):
        if first.wrong_must_lose and not lost:
            raise BadInput(f"wrong replies such as {telling[0].shown} win too, so any reply might. Fix {option}.")
        return "No wrong reply was seen to lose.", [
            f"its scorer lets every wrong reply win, such as {telling[0].shown}. That is right only if it judges side "
            "effects, or looks for something that must be absent."
        ]
    # Another case's answer may be right here too, and a scorer of side effects gives all replies to a case one score.
    judged = [each for trial in trials if not (has_own_agent and _is_blind(trial)) for each in trial.replies]
    warnings = [
        f"the wrong reply {each.shown} wins a case. Fix {option}, unless it looks for something that must be absent."
        for each in judged
        if each.won and each.kind in ("made up", "empty")
    ][:1]
    if right and len(lost) == len(right) and not has_own_agent:
        warnings += [f"each case's own answer loses, such as {lost[0].shown}. Look at {option}, unless that is meant."]
    if won := [each for each in right if each.won]:
        has_others = any(each.kind == "another's" and not each.won for each in wrong)
        loser = "another row's" if has_others else "a wrong one"
        return f"The answer {won[0].shown} wins, and {loser} loses.", warnings
    loser = next(each.shown for each in telling if not each.won)
    return f"The wrong reply {loser} loses. No reply was seen to win.", warnings


def _is_blind(trial: ScorerTrial) -> bool:
    return len({reply.won for reply in trial.replies}) == 1

"""The system prompt that a task's agent has without a harness. The user's own agent shows it only in its requests."""

from collections import Counter
from collections.abc import Sequence

from trinity.config.project import Project
from trinity.config.task import Task
from trinity.harness.module import lines_of
from trinity.runtime.episode import Episode


def own_prompt_of(project: Project, task: Task, episodes: Sequence[Episode]) -> str | None:
    """For the user's own agent, it is the lines that most episodes' main prompts share. None is the default prompt."""
    if not task.has_own_agent:
        return project.agent_for(task).system_prompt
    if not (prompts := [_main_prompt(each) for each in episodes if each.steps and each.steps[0].system is not None]):
        return ""
    counts = Counter(line for prompt in prompts for line in {*lines_of(prompt)})
    shared = {line for line, count in counts.items() if 2 * count > len(prompts)}
    typical = max(prompts, key=lambda prompt: len(shared & {*lines_of(prompt)}))
    return "\n".join(
        line for line in typical.strip().splitlines() if line.rstrip() in shared or not line.strip()
    ).strip()


def _main_prompt(episode: Episode) -> str:
    """The prompt under which it took the most steps, and of those the longest. The others are sub-agents'."""
    steps, prompt = Counter[str](), ""
    for step in episode.steps:
        steps[prompt := prompt if step.system is None else step.system] += 1
    return max(steps, key=lambda each: (steps[each], len(each)))

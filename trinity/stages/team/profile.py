"""Checks a project's team, and profiles it: what each member wins alone on the training cases, and at what cost."""

from functools import partial

from trinity.config.prices import price_of
from trinity.config.project import Project
from trinity.config.task import Task
from trinity.config.team import CONDUCTOR, Roster, Seat, TeamConfig
from trinity.core.data import JsonObject, interleave
from trinity.core.errors import BadInput
from trinity.core.notices import Command, Notice
from trinity.harness.export import Export
from trinity.harness.teams.crew import alone
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.results import Profile, mean_usd, oracle, success
from trinity.runtime.context import Context
from trinity.runtime.watchdog import Halted
from trinity.stages.team.episodes import TaskCase, TeamEpisodes

#: If a perfect choice for each case beats the best member by less than this, no leader could show a gain.
_MIN_LEAD = 0.03


async def profile(context: Context, handoff: Handoff) -> Profile:
    roster, cases = roster_of(context.project), training_cases(context.project, handoff)
    episodes = TeamEpisodes(context, {})
    context.progress.begin("profile", len(roster.seats))
    played = {}
    for name in roster.names:
        work = partial(episodes.play_all, name, roster, partial(alone, name), cases)
        played[name] = await context.tracker.task(f"profile {name}", work)
        context.progress.advance()
    scored = [row for row in zip(*played.values(), strict=True) if all(each.outcome.won is not None for each in row)]
    if not scored:
        raise Halted(Notice("No case could be played by every member. See ", Command("metrics"), "."))
    outcomes = {name: tuple(row[index].outcome for row in scored) for index, name in enumerate(played)}
    ranked = sorted(outcomes, key=lambda name: (-success(outcomes[name]), mean_usd(outcomes[name]) or 0))
    best, ceiling = success(outcomes[ranked[0]]), success(oracle(outcomes))
    if ceiling - best < _MIN_LEAD:
        await context.warn(
            context.address,
            f"There is no success to gain by choosing: {ranked[0]} alone wins {best:.0%}, and a perfect choice for "
            f"each case {ceiling:.0%}. A team could only save money, or gain by working together.",
        )
    openings = {row[0].outcome.case: row[0].opening for row in scored}
    return Profile(outcomes={name: outcomes[name] for name in ranked}, openings=openings, replies=episodes.replies)


def team_of(project: Project) -> TeamConfig:
    if project.team is None:
        raise BadInput("The project has no team. Add a [team] table: every table under [models] is then a member.")
    return project.team


def roster_of(project: Project) -> Roster:
    """Return the team's roster. Raises BadInput for a team that cannot be trained."""
    team, members = team_of(project), project.members
    if len(members) < 2 or CONDUCTOR in members:
        raise BadInput(f"team.members: a team needs two members or more, and none may be called {CONDUCTOR}.")
    models = {member.model: project.models[member.model] for member in members.values()}
    if nested := [name for name, config in models.items() if config.provider == "team"]:
        raise BadInput(f"team.members: models.{nested[0]} is a team, which cannot be a member of another.")
    if live := [task.id for task in project.tasks if not task.replayable]:
        raise BadInput(f"tasks[{live[0]}]: a team is trained on cached episodes, so its tasks must be replayable.")
    if graded := [task.id for task in project.tasks if task.graded_range or task.trials > 1 or task.group]:
        raise BadInput(
            f"tasks[{graded[0]}]: a team is trained and tested on single wins; remove objective, trials and group."
        )
    prices = [*map(price_of, models.values())]
    if team.price_weight and (None in prices or not any(price and price.input + price.output for price in prices)):
        raise BadInput("team.price_weight: needs usd_per_mtok for each member's model, and not all of them free.")
    seats = [
        Seat(name=name, model=member.model, harness=_harness_of(project, name)) for name, member in members.items()
    ]
    settings = team.model_dump(include={"self_verify", "aside_chars", "max_tokens"})
    return Roster(models=models, seats=tuple(seats), **settings)


def _harness_of(project: Project, member: str) -> JsonObject | None:
    """Return the harness that a member takes from its export, or None for a bare model."""
    if (given := project.given.member_exports.get(member)) is None:
        return None
    export, wanted = Export.model_validate(given), project.members[member].harness
    offered = {each.name: each.harness for each in export.routing.candidates if not each.harness.is_bare}
    if wanted is None and len(offered) == 1:
        [wanted] = offered
    offered |= {task: found[0].harness.with_skill(found[1]) for task in export.tasks if (found := export.routed(task))}
    if wanted not in offered:
        raise BadInput(f"team.members.{member}.harness: must be one of {', '.join(map(repr, offered))}.")
    return offered[wanted].as_json()


def training_cases(project: Project, handoff: Handoff) -> list[TaskCase]:
    """Return practice and gate cases, interleaved by task so that any stretch of the list covers the tasks evenly."""
    most = team_of(project).instances

    def cases_of(task: Task) -> list[TaskCase]:
        pools = handoff.pools[task.id]
        return [*{case.id: (task, case) for case in pools.practice + pools.gate}.values()][:most]

    return interleave(*map(cases_of, project.cohort("train")))

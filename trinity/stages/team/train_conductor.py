"""Training the Conductor: notes for a prompted one, and GRPO for a local one."""

from functools import partial

from trinity.config.model import ModelConfig
from trinity.config.project import Project
from trinity.config.team import Grpo, Roster, SavedConductor, SavedTeam
from trinity.core.errors import BadInput
from trinity.harness.teams.conductor import conduct
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.results import PROMPTED, Profile, TeamResults
from trinity.models.providers import Adapter
from trinity.runtime.context import Context
from trinity.stages.team.grpo import Trainer
from trinity.stages.team.notes import learn_notes
from trinity.stages.team.results import Contender, take_test
from trinity.stages.team.training_data import TeamTrainingData, training_data_of

TRAINED_MODEL = "trained conductor"


def prompted_model(project: Project) -> str:
    name = project.conductor.model or project.model_name("author")
    if project.models[name].provider == "team":
        raise BadInput(f"conductor.model: models.{name} is a team, which cannot conduct another. Name a model.")
    return name


async def train_conductor(context: Context, handoff: Handoff, profile: Profile) -> TeamResults:
    settings, training = context.project.conductor, training_data_of(context, handoff, profile)
    grpo = settings.grpo
    context.progress.begin("conductor", settings.rounds + (grpo.warm_up + grpo.steps if grpo else 0))
    prompted = await context.tracker.task("learn notes", partial(_prompted, training))
    contenders = {PROMPTED: _contender(training, prompted)}
    if grpo is None:
        return await take_test(training, handoff, prompted, None, contenders)

    roster = _with_model(training.roster, TRAINED_MODEL, _base(context.project, grpo))
    leader = SavedConductor(model=TRAINED_MODEL, max_tokens=grpo.max_tokens)
    trained = await context.tracker.task("train by GRPO", Trainer(training, roster, leader, grpo).train)
    before, team = (SavedTeam(roster=roster, leader=leader, weights=name) for name in (trained.before, trained.after))
    contenders = {
        "trained conductor": _contender(training, team),
        "conductor before GRPO": _contender(training, before),
    } | contenders
    results = await take_test(training, handoff, team, context.journal.artifacts.get(trained.after), contenders)
    return results.model_copy(update={"prompted": prompted, "rewards": trained.rewards})


async def _prompted(training: TeamTrainingData) -> SavedTeam:
    project = training.player.context.project
    name, settings = prompted_model(project), project.conductor
    roster = _with_model(training.roster, name, project.models[name])
    blank = SavedConductor(
        model=name, recursion=settings.recursion, notes_shown=settings.notes, max_tokens=roster.max_tokens
    )
    return SavedTeam(roster=roster, leader=await learn_notes(training, roster, blank))


def _base(project: Project, grpo: Grpo) -> ModelConfig:
    """Return the config of GRPO's base model: the project's own if it has one, so that its price applies."""
    same = (config for config in project.models.values() if (config.provider, config.model) == ("local", grpo.base))
    return next(same, ModelConfig(provider="local", model=grpo.base))


def _with_model(roster: Roster, name: str, config: ModelConfig) -> Roster:
    return roster.model_copy(update={"models": roster.models | {name: config}})


def _contender(training: TeamTrainingData, team: SavedTeam) -> Contender:
    assert team.leader.kind == "conductor"
    read, leader = training.player.context.journal.artifacts.get, partial(conduct, team.leader)
    adapters = {team.leader.model: Adapter(team.weights, partial(read, team.weights))} if team.weights else {}
    return lambda label, task_case: training.player.play(label, team.roster, leader, task_case, "test", adapters)

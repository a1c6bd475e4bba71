import pytest

from trinity.config.loading import load_project, project_from
from trinity.config.model import ModelConfig
from trinity.config.prices import price_of
from trinity.config.project import Project
from trinity.config.variables import api_key
from trinity.core.errors import BadInput

TASK = '[[tasks]]\nid = "caf\u00e9"\ndriver = "minigrid"\n'
MODEL = '[models.a]\nprovider = "openai"\nmodel = "m"\n'


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "trinity.toml").write_bytes(text.encode(encoding))
    return load_project(tmp_path)[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    assert load(tmp_path, TASK.replace("\n", newline), encoding) == load(tmp_path, TASK)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "tasks: is missing"),
        ("seed = \n", "not valid TOML.*line 1"),
        ("seed =\u00a01\n", "line 1.*holds a no-break space"),
        ('seed = "1"\n' + TASK, "seed: is text; write a number"),
        ("[evaluation]\ntrials = 3\n" + TASK, "evaluation.trials: is a setting of a task"),
        ("[limits]\nmax_call = 3\n" + TASK, "limits.max_call: is not a setting; the nearest is max_calls"),
        ("[limits]\nmax_usd = nan\n" + TASK, "limits.max_usd: should be a finite number"),
        ("[limits]\nconcurrency = true\n" + TASK, "limits.concurrency: should be a valid integer"),
        (TASK + "action_budget = 0\n", r"tasks\[caf.\].action_budget: should be greater"),
        (TASK + 'cohort = "unseen"\n', "nothing to train on"),
        (TASK + TASK, "used twice"),
        (TASK + "agent = { max_token = 7 }\n", "agent.max_token: is not a setting; the nearest is max_tokens"),
        (MODEL.replace(".a", ".team") + "usd_per_mtok = { inpt = 1, input = 1, output = 1 }\n" + TASK, "is input"),
        ('[team.members.team]\nmodel = "a"\nexprt = "e"\n' + MODEL + TASK, "the nearest is export"),
        ("[conductor.grpo]\nzzz = 1\n" + TASK, "conductor.grpo.zzz: is not a setting; use "),
        (TASK.replace("[[tasks]]", "[tasks]"), r"start each task with \[\[tasks\]\]"),
        (MODEL + '[roles]\nauthor = "b"\n' + TASK, r"roles.author: there is no \[models.b\]"),
        (MODEL + MODEL.replace(".a", ".b") + TASK, "roles.actor: is needed"),
        (MODEL + 'base_url = "localhost:80"\n' + TASK, "models.a.base_url: must be a URL"),
        ("[training]\ngate_pairs = 5\n" + TASK, "no change could ever be kept"),
        ('[agent]\nsystem_prompt_file = "gone.md"\n' + TASK, "agent.system_prompt_file: .*gone.md: cannot be read"),
        ("version = 2\n" + TASK, "version: should be 1"),
        ("a = " + "[" * 5000, "nested too deeply|not valid TOML"),
        ("#" * 1_000_001, "larger than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_file_and_field(tmp_path, text, message):
    with pytest.raises(BadInput, match=f"trinity.toml: .*{message}|{message}") as caught:
        load(tmp_path, text)
    assert "trinity.toml" in str(caught.value)


@pytest.mark.parametrize(
    "line", ['api_key = "sk-secret"', 'api_key_env = "sk-secret"', 'base_url = "http://u:sk-secret@localhost/v1"']
)
def test_a_key_in_the_file_is_refused_and_not_repeated(tmp_path, line):
    with pytest.raises(BadInput) as caught:
        load(tmp_path, f"{MODEL}{line}\n{TASK}")
    assert "sk-secret" not in str(caught.value)


def test_every_table_can_say_which_settings_it_has():
    definitions = Project.model_json_schema()["$defs"]

    def with_a_stray_key(schema):
        if "$ref" in schema:
            return with_a_stray_key(definitions[schema["$ref"].rpartition("/")[2]])
        if schema.get("additionalProperties") is False:
            inner = {name: with_a_stray_key(each) for name, each in schema["properties"].items() if name != "given"}
            return [{"zzz": 1}, *({name: table} for name, tables in inner.items() for table in tables)]
        if values := schema.get("additionalProperties") or next(iter(schema.get("patternProperties", {}).values()), 0):
            return [{"name": table} for table in with_a_stray_key(values)] if values is not True else []
        listed = [[table] for table in with_a_stray_key(schema["items"])] if "items" in schema else []
        return listed + [table for each in schema.get("anyOf", ()) for table in with_a_stray_key(each)]

    tables = with_a_stray_key(Project.model_json_schema())
    assert len(tables) > 15
    for table in tables:
        with pytest.raises(BadInput, match=r"zzz: is not a setting|split: must name a key"):
            project_from(table, "file")


def test_roles_fall_back_to_the_one_before(tmp_path):
    project = load(tmp_path, MODEL + MODEL.replace(".a", ".b") + '[roles]\nactor = "a"\nauthor = "b"\n' + TASK)
    assert [project.model_name(role) for role in ("actor", "author", "reviewer")] == ["a", "b", "b"]


def test_a_task_overrides_the_agent_setting_by_setting(tmp_path):
    (tmp_path / "prompt.md").write_text("Be brief.\n")
    project = load(tmp_path, '[agent]\nsystem_prompt_file = "prompt.md"\n' + TASK + "agent = { max_tokens = 7 }\n")
    agent = project.agent_for(project.tasks[0])
    assert (agent.system_prompt, agent.max_tokens) == ("Be brief.", 7)


def test_with_no_models_and_no_variables_the_embedded_model_runs(tmp_path):
    assert load(tmp_path, TASK).model_for("actor").provider == "local"


def test_variables_choose_the_model_over_a_named_preset(tmp_path, monkeypatch):
    (tmp_path / "providers.toml").write_text('[lab]\nprovider = "openai"\nmodel = "old"\nbase_url = "http://localhost"')
    monkeypatch.setenv("TRINITY_PROVIDERS_FILE", str(tmp_path / "providers.toml"))
    monkeypatch.setenv("TRINITY_PROVIDER", "lab")
    monkeypatch.setenv("TRINITY_MODEL", "new")
    assert load(tmp_path, TASK).model_for("actor") == ModelConfig(
        provider="openai", model="new", base_url="http://localhost"
    )


def test_a_providers_own_key_variable_wins(monkeypatch):
    config = ModelConfig(provider="anthropic", model="m")
    with pytest.raises(BadInput, match="ANTHROPIC_API_KEY"):
        api_key(config)
    monkeypatch.setenv("TRINITY_API_KEY", "general")
    assert api_key(config) == "general"
    monkeypatch.setenv("ANTHROPIC_API_KEY", "own")
    assert api_key(config) == "own"


def test_a_list_price_holds_only_at_the_providers_own_address():
    assert price_of(ModelConfig(provider="anthropic", model="claude-opus-5")).output == 25
    assert price_of(ModelConfig(provider="anthropic", model="claude-opus-5", base_url="http://localhost")) is None

"""Trinity changes, moves and removes only the files that it wrote."""

import contextlib
import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import trinity
from tests.support import researcher
from tests.support.projects import LOOP, run
from tests.support.reader import Reader, draft, move, search_project
from tests.support.server import ModelServer, follower
from trinity.cli.discovery import export_library
from trinity.cli.init import make_project
from trinity.cli.report import write_page
from trinity.cli.servers import serve
from trinity.core.errors import BadInput
from trinity.core.files import write_atomically
from trinity.ledger import run as runs
from trinity.ledger.run import WHOLE_RUN
from trinity.ledger.verify import inspect
from trinity.ledger.writer import Writer
from trinity.reports.metrics import measure
from trinity.stages.pipeline import controls

#: In every kind of place that Trinity writes to, and under names like its own.
MINE = (
    *("explore/notes.ipynb", "train/modules/notes.txt", "train/images/cat.png", "route/plots/gain.svg"),
    *("route/partial.duckdb.bak", "discover/.head.json.partial", ".train.discarded/a", ".discover.partial/a"),
    *("earlier-1/train/a", "earlier-1/reusable", "earlier-ideas/reusable", ".lock"),
)


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def mine_in(folder):
    """Every file that `put` wrote, and every copy of one."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.stat().st_size == len("mine"))
    return {file.relative_to(folder).as_posix() for file in files if file.read_text() == "mine"}


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sealed")
    with ModelServer(Reader(move(modules=[draft()]))) as server:
        return run(search_project(folder / "p", server.url, training={"max_episodes": 50}), folder / "run")


@pytest.fixture
def used(sealed, server, tmp_path):
    """A sealed search, into which the user has put files."""

    def again(episodes=50, comment="", names=WHOLE_RUN):
        project = search_project(tmp_path / "p", server.url, training={"max_episodes": episodes})
        with (project / "driver.py").open("a") as driver:
            driver.write(comment)
        return run(project, out, names)

    server.policy = Reader(move(modules=[draft()]))
    put(out := shutil.copytree(sealed, tmp_path / "run"), *MINE)
    return SimpleNamespace(out=out, again=again)


@pytest.mark.parametrize("name", ["explore/notes.ipynb", "train/data.json", "analyse"])
def test_optimize_refuses_a_folder_in_which_a_stages_name_is_taken(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "work", name)
    asked, cases = [], [{"q": f"Say {n}.", "answer": str(n)} for n in range(20)]
    with pytest.raises(BadInput, match=f"{Path(name).parts[0]} was not written by Trinity"):
        trinity.optimize(lambda case, llm: asked.append(case), cases, model=asked.append, out="work")
    assert asked == [] and [each.name for each in (tmp_path / "work").iterdir()] == [Path(name).parts[0]]
    assert mine_in(tmp_path / "work") == {name}


def test_a_stage_is_not_copied_into_a_folder_of_the_users(finished, project, server, tmp_path):
    put(tmp_path / "new", "analyse/notes.txt")
    with pytest.raises(BadInput, match="analyse was not written by Trinity"):
        run(project, tmp_path / "new", ["analyse"], source=finished)
    assert server.requests == [] and runs.stages_in(tmp_path / "new") == []


def test_a_stage_of_another_run_is_not_changed_through_a_link(used, server, tmp_path):
    (used.out / "train").symlink_to(other := (used.out / "train").rename(tmp_path / "elsewhere"))
    with pytest.raises(BadInput, match="train is a link"):
        used.again(120)
    assert inspect(other).sealed and server.requests == [] and measure([used.out]).overall


def test_reading_a_run_passes_over_a_folder_of_the_users(finished):
    put(finished, "profile/me.json", "evaluate/notes.txt")
    assert [*runs.verified(finished)] == ["discover", "explore", "analyse", "train", "route"]
    assert measure([finished]).overall.verdict == "better"


def test_an_edit_leaves_the_users_files_in_place(used, server):
    (used.out / "explore/data").symlink_to("nowhere")
    used.again(comment="# A comment.\n")
    assert mine_in(used.out) == {*MINE} and (used.out / "explore/data").is_symlink() and server.requests == []
    assert measure([used.out]).overall == measure([used.out / "earlier-2"]).overall


def test_more_budget_leaves_them_in_place_and_so_does_an_edit_before_the_test(used):
    used.again(120, names=WHOLE_RUN[:-1])
    assert mine_in(used.out) == {*MINE} and "route" not in runs.stages_in(used.out)
    used.again(120, comment="# A comment.\n")
    assert mine_in(used.out) == {*MINE} and measure([used.out]).overall.verdict == "better"


def test_a_new_start_leaves_them_in_place(used):
    earlier = controls.start_anew(used.out)
    assert mine_in(used.out) == {*MINE} and runs.stages_in(used.out) == []
    assert measure([earlier]).overall == measure([used.again()]).overall and mine_in(used.out) == {*MINE}


def test_a_new_start_in_a_folder_that_is_no_run_moves_nothing(tmp_path):
    put(tmp_path, "train/rows.csv")
    assert controls.start_anew(tmp_path) is None and mine_in(tmp_path) == {"train/rows.csv"}


def test_a_file_with_the_name_of_a_result_is_kept_and_the_run_goes_on_once_it_is_moved(project, server, tmp_path):
    server.policy, out = lambda body: (put(tmp_path / "run", "explore/runs.json"), follower(body))[1], tmp_path / "run"
    with pytest.raises(BadInput, match=r"runs\.json was not written by Trinity"):
        run(project, out, ["discover", "explore"])
    assert mine_in(out) == {"explore/runs.json"}
    (out / "explore/runs.json").unlink()
    server.requests.clear()
    assert runs.verified(run(project, out, ["discover", "explore"]))["explore"].sealed and server.requests == []


class Killed(BaseException):
    pass


@pytest.mark.parametrize("change", ["copy", "discard"])
def test_a_kill_at_any_step_leaves_one_intact_ledger_with_its_images(sealed, tmp_path, monkeypatch, change):
    """Large images are files of their own, so a ledger cannot move in one step."""

    async def write(folder):
        async with contextlib.aclosing(Writer.open(folder)) as ledger:
            ledger.append("begin", inspect(sealed / "discover").begin.as_json())
            ledger.put(b"\x89PNG" + bytes(200_000))
            await ledger.commit()

    LOOP.run(write(first := tmp_path / "first"))
    put(first, "images/cat.png")

    def dying(function):
        def step(*arguments, **options):
            if next(steps) == last:
                raise Killed
            return function(*arguments, **options)

        return step

    for last in itertools.count():
        source = shutil.copytree(first, tmp_path / str(last) / "discover")
        target, steps = source.parent / "copy/discover", itertools.count()
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            for name in ("unlink", "rename", "replace", "rmdir", "hardlink_to"):
                patch.setattr(Path, name, dying(getattr(Path, name)))
            if change == "copy":
                runs.adopt(inspect(source), target.parent)
            else:
                runs.discard(inspect(source))
        for folder in (source, target):
            with runs.locked(folder.parent):
                assert inspect(folder).problems == []
        assert mine_in(source.parent) == {"discover/images/cat.png"}
        held = [inspect(folder).events for folder in (source, target)]
        if next(steps) <= last:
            break
        assert change == "discard" or max(held) == 2
    assert last > 1 and held == {"copy": [2, 2], "discard": [0, 0]}[change]
    assert [each.name for each in source.glob("images/*")] == ["cat.png"] or change == "copy"


def test_a_page_replaces_only_a_report(sealed, tmp_path):
    put(tmp_path, "index.html")
    (tmp_path / "link.html").symlink_to("index.html")
    for name in ("index.html", "link.html"):
        with pytest.raises(BadInput, match="is not a report of Trinity's"):
            write_page([sealed], tmp_path / name)
    (tmp_path / "latest.html").symlink_to("report.html")
    for name in ("report.html", "report.html", "latest.html"):
        write_page([sealed], tmp_path / name)
    assert mine_in(tmp_path) == {"index.html", "link.html"} and (tmp_path / "latest.html").is_symlink()


def test_a_library_replaces_only_an_earlier_one_that_was_not_edited(server, tmp_path):
    server.policy = researcher.Researcher()
    out = run(researcher.search_project(tmp_path / "p", server.url), tmp_path / "run", ["discover"])
    put(folder := tmp_path / "library", "tasks.toml")
    with pytest.raises(BadInput, match=r"tasks\.toml is not as an export wrote it"):
        export_library(out, folder)
    assert [each.name for each in folder.iterdir()] == ["tasks.toml"]
    (folder / "tasks.toml").unlink()
    export_library(out, folder)
    # The dated handoff names its run, so a moved run gives another.
    export_library(out := out.rename(tmp_path / "moved"), folder)
    assert '"../moved"' in max(folder.glob("handoff-*")).read_text()
    put(folder, "task-tree.md")
    with pytest.raises(BadInput, match=r"task-tree\.md is not as an export wrote it"):
        export_library(out, folder)
    assert mine_in(folder) == {"task-tree.md"}


def test_init_writes_through_no_link(tmp_path):
    (tmp_path / "trinity.toml").symlink_to("elsewhere.toml")
    with pytest.raises(BadInput, match="already exists"):
        make_project(tmp_path, "quickstart")


def test_serve_refuses_a_folder_of_the_users_under_the_name_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trinity.cli.servers.prefect_server", lambda ui: pytest.fail("It went on to start a server."))
    put(tmp_path, ".trinity-serve/.gitignore")
    with pytest.raises(BadInput, match="was not written by `trinity serve`"):
        serve(None, None, 0)
    assert mine_in(tmp_path) == {".trinity-serve/.gitignore"}


def test_a_write_that_fails_leaves_no_file_behind(tmp_path):
    put(tmp_path, "taken/a")
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path / "taken", b"")
    assert [each.name for each in tmp_path.iterdir()] == ["taken"]

"""MiniWoB++ in Chromium. The page's clock moves only with the agent's actions, so an episode replays."""

import atexit
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from playwright.sync_api import Browser, Page, sync_playwright

from trinity.adapters.loading import read_options
from trinity.core.data import Record, digest, legible
from trinity.core.driver import Driver, Observation, Receipt, Session
from trinity.core.errors import BadInput
from trinity.core.schemas import object_of, one_of

_START, _STEP_MS = 1_500_000_000, 1000
_VIEW = {"x": 0, "y": 0, "width": 160, "height": 210}
_TEXT_FIELDS = (
    "TEXTAREA",
    *(f"INPUT_{kind}" for kind in ("text", "password", "number", "email", "search", "date", "time")),
)
_KEYS = ("Enter", "Tab", "Escape", "Backspace", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight")
# The tasks' own limit of ten seconds would measure the model's speed.
_BEGIN = """seed => {
    core.EPISODE_MAX_TIME = 1e9; Math.seedrandom(seed); core.setDataMode("train"); core.startEpisodeReal();
}"""
_READ = """() => {
    const said = core.getUtterance(), leaves = [];
    const visit = node =>
        node.children.length && node.tag !== "SELECT" ? node.children.forEach(visit) : leaves.push(node);
    visit(core.getDOMInfo());
    for (const leaf of leaves.filter(each => each.tag === "SELECT")) {
        const menu = core.previousDOMInfo[leaf.ref];
        leaf.options = [...menu.options].map(option => option.text);
        leaf.value = [...menu.selectedOptions].map(option => option.text).join(", ");
    }
    return {said: said.utterance ?? said, leaves, done: WOB_DONE_GLOBAL, reward: WOB_RAW_REWARD_GLOBAL};
}"""

#: Idle tabs, with their numbers of uses. Reusing one is far faster, but each move of its clock slows later loads.
_idle: list[tuple[Page, int]] = []
_MAX_USES = 30


class WebOptions(Record):
    """A MiniWoB++ task in Chromium, without dragging or clicking by position. It needs the `web` extra."""

    task: str
    """Its name, such as `"click-button"`."""
    observe: Literal["text", "image", "both"] = "text"
    """What the agent is shown."""


@dataclass
class _PageState:
    page: Page
    uses: int
    options: WebOptions


class MiniWoB(Driver):
    shares_process = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        _page_of(read_options(WebOptions, options).task)

    def fingerprint(self) -> str:
        return f"miniwob {version('miniwob')}, driver 1"

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        options = read_options(WebOptions, world)
        page, uses = _idle.pop() if _idle else (_new_page(), 0)
        try:
            page.clock.set_system_time(_START)
            page.goto(_page_of(options.task).as_uri())
            page.evaluate(_BEGIN, (instance or {"seed": 0})["seed"])
            state, episode = _advance_and_read(page), _PageState(page, uses + 1, options)
            return Session(observation=_observation(episode, state), action_schema=_actions(state), state=episode)
        except BaseException:
            page.context.close()
            raise

    def step(self, session: Session, action: Any) -> Receipt:
        _perform(session.state.page, action)
        state = _advance_and_read(session.state.page)
        if state["done"]:
            reward = float(state["reward"])
            return Receipt(observation=Observation(text="Over."), done=True, success=reward >= 1, score=reward)
        return Receipt(observation=_observation(session.state, state), action_schema=_actions(state))

    def initial_state(self, world: dict[str, Any], instance: dict[str, Any]) -> str:
        """Hash the page's markup, which includes hidden elements."""
        session = self.reset(world, instance)
        try:
            return digest([world["task"], session.state.page.evaluate("document.getElementById('wrap').innerHTML")])
        finally:
            self.close(session)

    def close(self, session: Session) -> None:
        if session.state.uses < _MAX_USES:
            _idle.append((session.state.page, session.state.uses))
        else:
            session.state.page.context.close()


def _pages() -> dict[str, Path]:
    if (spec := find_spec("miniwob")) is None or spec.origin is None:
        raise BadInput("the package miniwob is not installed; install Trinity's `web` extra")
    return {file.stem: file for file in sorted(Path(spec.origin).parent.glob("html/miniwob/*.html"))}


def _page_of(task: str) -> Path:
    if (file := _pages().get(task)) is None:
        raise BadInput('options.task must name a MiniWoB++ task, such as task = "click-button"')
    return file


@cache
def _browser() -> Browser:
    """Launch Chromium. It is driven through a pipe and exits when that closes, however its worker ends."""
    names = [os.environ.get("MINIWOB_CHROME_BINARY") or "chromium", "chromium-browser", "google-chrome"]
    if (binary := next(filter(None, map(shutil.which, names)), None)) is None:
        raise BadInput("no Chromium was found; install it, or set MINIWOB_CHROME_BINARY to its path")
    playwright = sync_playwright().start()
    atexit.register(playwright.stop)
    browser = playwright.chromium.launch(executable_path=binary, args=["--disable-gpu", "--disable-quic"])
    atexit.register(browser.close)
    return browser


def _new_page() -> Page:
    context = _browser().new_context(
        offline=True, locale="en-US", timezone_id="UTC", viewport={"width": 500, "height": 240}
    )
    context.clock.install(time=_START - 3600)
    context.clock.pause_at(_START)
    return context.new_page()


def _advance_and_read(page: Page) -> Any:
    page.clock.run_for(_STEP_MS)
    return page.evaluate(_READ)


def _perform(page: Page, action: Mapping[str, Any]) -> None:
    if "press" in action:
        page.keyboard.press(action["press"])
    elif "select" in action:
        choose = """([ref, text]) => {
            const menu = core.previousDOMInfo[ref], option = [...menu.options].find(each => each.text === text);
            option.selected = !menu.multiple || !option.selected;
            menu.dispatchEvent(new Event("change", {bubbles: true}));
        }"""
        page.evaluate(choose, [action["select"], action["option"]])
    else:
        page.evaluate("ref => core.elementClick(ref)", int(action.get("click", action.get("type"))))
        if "type" in action:
            page.evaluate("ref => core.previousDOMInfo[ref].select()", int(action["type"]))
            page.keyboard.type(action["text"])


def _actions(state: Any) -> dict[str, Any]:
    elements = [leaf for leaf in state["leaves"] if leaf["ref"] > 0]
    fields = [leaf["ref"] for leaf in elements if leaf["tag"] in _TEXT_FIELDS]
    kinds = [object_of(click=one_of(leaf["ref"] for leaf in elements))] if elements else []
    kinds += [object_of(type=one_of(fields), text={"type": "string", "maxLength": 500})] if fields else []
    menus = [leaf for leaf in elements if leaf.get("options")]
    kinds += [object_of(select=one_of([menu["ref"]]), option=one_of(menu["options"])) for menu in menus]
    return {"anyOf": [*kinds, object_of(press=one_of(_KEYS))]}


def _observation(episode: _PageState, state: Any) -> Observation:
    observe = episode.options.observe
    lines = [state["said"], *(_describe(leaf, by_place=observe == "image") for leaf in state["leaves"])]
    images = [] if observe == "text" else [episode.page.screenshot(clip=_VIEW, animations="disabled")]  # type: ignore[arg-type]
    return Observation(text="\n".join(filter(None, lines)), images=images)


def _describe(leaf: Any, *, by_place: bool) -> str:
    if leaf["ref"] < 0:
        return "" if by_place else f"text {legible(leaf['text'])}"
    if by_place:
        return f"[{leaf['ref']}] at x={leaf['left'] + leaf['width'] / 2:.0f}, y={leaf['top'] + leaf['height'] / 2:.0f}"
    names = [f"{key}={legible(leaf[key])}" for key in ("id", "classes", "value") if leaf.get(key) not in (None, "", {})]
    return " ".join(
        [f"[{leaf['ref']}] {leaf['tag'].lower()}", *[legible(leaf.get("text"))] * bool(leaf.get("text")), *names]
    )


def catalogue() -> Iterator[dict[str, Any]]:
    for name in _pages():
        about = {"description": f"The MiniWoB++ task {name}.", "action_budget": 15}
        yield {"name": name, "family": name.rstrip("-0123456789"), "options": {"task": name}} | about

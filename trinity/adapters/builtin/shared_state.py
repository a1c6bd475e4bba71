"""Keeps an agent's episodes apart where they share state in one process: a client made once, or a framework's cache.

Each episode has its own address and key, and a client that was made once holds those of some other episode. So httpx,
which the OpenAI and Anthropic SDKs use, is wrapped to send such a request to the episode that makes it. Requests with
any other key are left alone. Other HTTP libraries cannot be redirected, so there the mistake is only detected.
"""

import contextlib
import contextvars
import importlib
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, wraps
from operator import attrgetter
from typing import Any
from urllib.parse import urlsplit

from trinity.core.driver import ModelAccess
from trinity.core.errors import TrinityError

#: What a client gets that is made at import, before any episode. Nothing can listen on port 0.
AT_IMPORT = ModelAccess(
    "http://127.0.0.1:0/v1",
    "trinity-agent-at-import",
    "",
    ModelAccess("http://127.0.0.1:0/v1", "trinity-environment-at-import", ""),
)
WRONG_EPISODE = (
    "The agent sent a call to the address of another episode, so its client was made only once. That works for clients "
    "on httpx, such as the OpenAI and Anthropic SDKs, but not for this one, or not from a thread that the agent starts "
    "without ThreadPoolExecutor. Make the client inside the agent, from its llm or the variables of that episode."
)
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
#: The caches of replies that frameworks keep for a whole process: a module, an attribute, and the value for "off".
_CACHES = (
    ("dspy", "cache.enable_memory_cache", False),
    ("dspy", "cache.enable_disk_cache", False),
    ("litellm", "cache", None),
    ("langchain_core.globals", "_llm_cache", None),
)


@dataclass(eq=False)
class _Playing:
    llm: ModelAccess
    #: Whether no other episode can run in this process, so that every thread is this one's.
    is_alone: bool
    reached_running_episode: bool = False
    reached_ended_episode: bool = False

    @property
    def endpoints(self) -> tuple[ModelAccess, ModelAccess]:
        return self.llm, self.llm.environment or self.llm


_current = contextvars.ContextVar[_Playing | None]("trinity_episode", default=None)
_running: dict[int | None, _Playing] = {}
#: Every port that an episode has had, and every key with its place in `endpoints`. A client may outlive a run.
_ports: set[int | None] = set()
_keys: dict[str, int] = {}
_installing = threading.Lock()


@contextlib.contextmanager
def playing(llm: ModelAccess, *, is_alone: bool) -> Iterator[None]:
    """Give this episode the model calls made inside the block. Raises TrinityError if one went to another episode."""
    with _installing:
        _install()
    episode = _Playing(llm, is_alone)
    token, ports = _current.set(episode), _register(episode)
    _running.update(dict.fromkeys(ports, episode))
    try:
        yield
    except Exception:
        # An old port may since have gone to a server of the user's, so it counts only if the agent fails.
        if not (episode.reached_ended_episode or episode.reached_running_episode):
            raise
        raise TrinityError(WRONG_EPISODE) from None
    finally:
        _current.reset(token)
        for port in ports:
            if _running.get(port) is episode:
                del _running[port]
    if episode.reached_running_episode:
        raise TrinityError(WRONG_EPISODE)


def turn_off_caches(restore: contextlib.ExitStack) -> None:
    """Turn off the caches of the frameworks that are loaded, until `restore` is closed.

    They find a reply by its request alone, so one harness would be scored on another's replies.
    """
    for module, path, off in _CACHES:
        *parents, name = path.split(".")
        with contextlib.suppress(KeyError, AttributeError):
            owner = attrgetter(*parents)(sys.modules[module]) if parents else sys.modules[module]
            if (before := getattr(owner, name)) is not off:
                setattr(owner, name, off)
                restore.callback(setattr, owner, name, before)


def _register(episode: _Playing) -> set[int | None]:
    for place, endpoint in enumerate(episode.endpoints):
        _keys.setdefault(endpoint.api_key, place)
    _ports.update(ports := {urlsplit(endpoint.base_url).port for endpoint in episode.endpoints})
    return ports


def _caller() -> _Playing | None:
    return _current.get() or next((each for each in [*_running.values()] if each.is_alone), None)


@cache
def _install() -> None:
    """Wrap what sends requests and starts threads. Outside an episode the wrappers do nothing."""
    _register(_Playing(AT_IMPORT, is_alone=False))
    _wrap(socket.socket, "connect", _check_port)
    _wrap(ThreadPoolExecutor, "submit", _in_this_episode)
    for name in ("httpx", "httpx2"):
        with contextlib.suppress(ImportError):
            library = importlib.import_module(name)
            for client in (library.Client, library.AsyncClient):
                _wrap(client, "build_request", _redirected)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *arguments, **named: wrapper(original, *arguments, **named)))


def _redirected(build: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Build an httpx request. If it has any episode's key, give it the port and the key of the caller's."""
    request = build(*arguments, **named)
    if request.url.host == "127.0.0.1" and (episode := _caller()):
        for header in _KEY_HEADERS:
            if (key := (value := request.headers.get(header, "")).removeprefix("Bearer ")) in _keys:
                own = episode.endpoints[_keys[key]]
                request.url = request.url.copy_with(port=urlsplit(own.base_url).port)
                request.headers.update({header: value.replace(key, own.api_key), "host": request.url.netloc.decode()})
    return request


def _in_this_episode(
    submit: Callable[..., Any], pool: object, work: Callable[..., Any], /, *arguments: Any, **named: Any
) -> Any:
    """Submit work to a thread pool, so that its calls belong to the episode that submits it."""
    if (episode := _current.get()) is None:
        return submit(pool, work, *arguments, **named)

    def run() -> Any:
        token = _current.set(episode)
        try:
            return work(*arguments, **named)
        finally:
            _current.reset(token)

    return submit(pool, run)


def _check_port(connect: Callable[..., None], sock: socket.socket, address: Any) -> None:
    if isinstance(address, tuple) and address[0] == "127.0.0.1" and address[1] in _ports:
        caller, owner = _caller(), _running.get(address[1])
        if caller and owner and owner is not caller:
            caller.reached_running_episode = True
            raise ConnectionRefusedError(WRONG_EPISODE)
        if owner is None:
            for episode in [caller] if caller else [*_running.values()]:
                episode.reached_ended_episode = True
    connect(sock, address)

import asyncio
import contextlib
import logging
from unittest import mock

from trinity.core import progress as terminal
from trinity.flows import display as flows


def test_a_terminal_shows_spend_before_any_bar_and_after_a_bar_is_full(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "_LINE_SECONDS", -1)
    with terminal.ProgressDisplay() as progress:
        progress.spent(1, 0.25)
        progress.begin("train", 1)
        progress.advance()
        progress.spent(2, 0.5)
    first, *_, last = capsys.readouterr().err.splitlines()
    assert first == "So far 1 call, $0.2500" and last.endswith("so far 2 calls, $0.5000")


def test_a_flow_logs_spend_before_any_bar_and_goes_on_while_its_server_is_away(monkeypatch, caplog):
    def away():
        raise ConnectionError

    monkeypatch.setattr(flows, "get_run_logger", logging.getLogger)
    monkeypatch.setattr(flows, "get_client", away)

    async def work(progress):
        async with progress.shown():
            progress.spent(3, 1.5, at_least=True)

    with caplog.at_level(logging.INFO):
        asyncio.run(work(flows.FlowProgress()))
    assert caplog.messages == ["So far 3 calls, $1.50 or more"]


def test_the_log_and_the_card_follow_the_spend_within_one_piece_of_work(monkeypatch, caplog):
    create, update = mock.AsyncMock(), mock.AsyncMock()
    monkeypatch.setattr(flows, "get_run_logger", logging.getLogger)
    monkeypatch.setattr(flows, "get_client", lambda: contextlib.nullcontext(mock.AsyncMock()))
    monkeypatch.setattr(flows, "acreate_progress_artifact", create)
    monkeypatch.setattr(flows, "aupdate_progress_artifact", update)

    async def work(progress):
        progress.begin("train", 4)
        progress.advance()
        for calls in (1, 2):
            async with progress.shown():
                progress.spent(calls, calls)

    with caplog.at_level(logging.INFO):
        asyncio.run(work(flows.FlowProgress()))
    assert caplog.messages == ["train 1/4, so far 1 call, $1.00", "train 1/4, so far 2 calls, $2.00"]
    assert (create.call_count, update.call_count) == (1, 1)
    card = update.call_args.kwargs["description"]
    assert card.split("\n\n") == [f"`{'█' * 4}{'░' * 12}` **25%**", "1 of 4 done", "So far 2 calls, $2.00"]

import hashlib
import shutil

import duckdb
import pytest

from tests.support.projects import rows, run, trinity
from trinity.ledger.chain import event_hash
from trinity.ledger.run import Tampered, verified


def tamper(folder, statement, stage="explore"):
    with duckdb.connect(folder / stage / "ledger.duckdb") as connection:
        connection.execute(statement)


def rewrite_from(folder, stage, seq):
    """Change one event, and mend every hash after it."""
    with duckdb.connect(folder / stage / "ledger.duckdb") as connection:
        events = connection.execute("SELECT * FROM events WHERE seq >= ? ORDER BY seq", [seq]).fetchall()
        previous = events[0][3]
        for number, kind, payload, _, _ in events:
            payload += " " * (number == seq)
            new = event_hash(previous, number, kind, payload)
            update = "UPDATE events SET payload = ?, prev_hash = ?, hash = ? WHERE seq = ?"
            connection.execute(update, [payload, previous, new, number])
            previous = new


def test_the_hash_is_as_documented(reference):
    events = rows(reference.run, "SELECT prev_hash, seq, kind, payload, hash FROM events")
    assert len(events) > 100
    for *parts, stored in events:
        assert hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest() == stored


@pytest.mark.parametrize(
    ("statement", "place"),
    [
        ("UPDATE events SET payload = payload || ' ' WHERE seq = 7", r"event 7 \(\w+\) was changed"),
        ("UPDATE events SET payload = NULL WHERE seq = 1", r"event 1 \(begin\) was changed"),
        ("UPDATE events SET kind = 'other' WHERE seq = 7", r"event 7 \(other\) was changed"),
        ("DELETE FROM events WHERE seq = 7", "event 7 was removed"),
        ("DELETE FROM events WHERE seq = 1", "event 1 was removed"),
        ("DELETE FROM events WHERE seq > 20", r"events 21 to \d+ were removed from the end"),
        ("DELETE FROM events", r"events 1 to \d+ were removed"),
        ("UPDATE events SET seq = 15 - seq WHERE seq IN (7, 8)", r"event 7 \(\w+\) was changed or moved"),
        ("INSERT INTO events SELECT * FROM events WHERE seq = 7", "event 7 stands twice"),
        ("UPDATE artifacts SET data = 'x' WHERE rowid = 0", r"artifact \w{64} \(of event \d+\) was changed"),
        ("DELETE FROM artifacts WHERE rowid = 0", r"artifact \w{64} \(of event \d+\) was removed"),
        ("DROP TABLE artifacts", "is damaged"),
    ],
)
def test_tampering_is_named_with_its_place(finished, statement, place):
    tamper(finished, statement)
    with pytest.raises(Tampered, match=f"explore/ledger.duckdb: {place}"):
        verified(finished)


def test_a_last_stage_cut_off_together_with_its_head_file_shows(finished):
    tamper(finished, "DELETE FROM events WHERE kind = 'seal'", "route")
    (finished / "route/head.json").unlink()
    with pytest.raises(Tampered, match=r"route/ledger.duckdb: its seal.*was removed"):
        verified(finished)


def test_a_chain_with_mended_hashes_no_longer_fits_its_head_or_the_next_stage(finished):
    rewrite_from(finished, "analyse", 3)
    with pytest.raises(Tampered, match=r"analyse/ledger.duckdb: event \d+ or one before it was rewritten"):
        verified(finished)
    (finished / "analyse/head.json").unlink()
    with pytest.raises(Tampered, match="is not the ledger that train was made from"):
        verified(finished)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "explore/runs.json").write_text("{}"), "runs.json: was changed"),
        (lambda run: next(run.glob("train/modules/*.py")).unlink(), r"calculator-\w+.py: was removed"),
        (lambda run: (run / "route/ledger.duckdb").unlink(), "route/ledger.duckdb: was removed"),
        (lambda run: (run / "route/ledger.duckdb").write_text("junk"), "route/ledger.duckdb: is damaged"),
        (lambda run: (run / "train/modules/extra.py").touch(), "extra.py: was added"),
        (lambda run: (run / "explore/head.json").unlink(), "explore/head.json: was removed"),
        (lambda run: shutil.rmtree(run / "analyse"), "analyse: was removed"),
    ],
)
def test_damage_to_files_is_named(finished, damage, message):
    damage(finished)
    with pytest.raises(Tampered, match=message):
        verified(finished)


def test_a_later_stage_refuses_tampered_input(finished, project, server, tmp_path):
    tamper(finished, "DELETE FROM events WHERE seq = 7")
    with pytest.raises(Tampered, match="event 7 was removed"):
        run(project, tmp_path / "new", ["analyse"], source=finished)
    assert server.requests == []


def test_the_commands_exit_1_on_a_tampered_run(finished):
    assert trinity("verify", finished).returncode == 0
    tamper(finished, "DELETE FROM events WHERE seq = 7")
    for name in ("verify", "metrics"):
        result = trinity(name, finished)
        assert (result.returncode, "event 7 was removed" in result.stderr) == (1, True)


def test_a_kill_between_the_seal_and_its_files_is_mended_by_resuming(finished, project, server):
    (finished / "route/head.json").unlink()
    (finished / "route/test-results.json").unlink()
    assert not verified(finished)["route"].sealed
    run(project, finished)
    assert verified(finished)["route"].sealed and server.requests == []

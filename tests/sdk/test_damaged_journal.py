"""A journal is deleted, replaced or damaged. What can be read ships, and the rest is named."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import statelog
from tests.support import journals
from tests.support.programs import free_port

PAGE = 4096
# In another process, because closing any handle of a file drops all of a process's locks on it.
ZERO_PAGE = """
import sys
with open(sys.argv[1], "r+b") as file:
    file.seek((int(sys.argv[2]) - 1) * 4096)
    file.write(bytes(4096))
"""
OTHER_WRITER = """
import sys, statelog
agent = statelog.Log(journal=sys.argv[1]).agent(sys.argv[2], initial={"n": 0})
print(flush=True)
for line in sys.stdin:
    print(agent.record({"n": int(line)}), flush=True)
"""


def zero_page(folder, number):
    subprocess.run([sys.executable, "-c", ZERO_PAGE, folder / "journal.db", str(number)], check=True)


def zero_middle_page_of(folder, name, kind):
    with closing(sqlite3.connect(folder / "journal.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        query = "SELECT pageno FROM dbstat WHERE name = ? AND pagetype = ? ORDER BY path"
        pages = database.execute(query, (name, kind)).fetchall()
    zero_page(folder, pages[len(pages) // 2][0])


def write(agent, numbers, padding=0):
    for number in numbers:
        agent.record({"n": number, **({"text": f"{number:04}" * padding} if padding else {})})


def stored_versions(server, agent_id):
    query = f"SELECT groupArray(version) AS versions FROM mutations WHERE agent_id = '{agent_id}'"
    return set(statelog.History(server.url).sql(query)[0]["versions"])


def lost_versions(status):
    return {each for loss in status.lost if loss.agent_id for each in range(loss.first, loss.last + 1)}


def put_another_file(folder):
    with statelog.Log(journal=folder.with_name("another")) as log:
        log.agent("stranger", initial={})
    (folder.with_name("another") / "journal.db").replace(folder / "journal.db")


ACCIDENTS = {
    "folder": shutil.rmtree,
    "renamed": lambda folder: folder.rename(folder.with_name("elsewhere")),
    "file": lambda folder: (folder / "journal.db").unlink(),
    "wal": lambda folder: (folder / "journal.db-wal").unlink(),
    "replaced": put_another_file,
}


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_files_removed_under_a_running_agent_lose_nothing(module_server, tmp_path, caplog, accident):
    folder, history = tmp_path / "journal", statelog.History(module_server.url)
    with statelog.Log(journal=folder) as log:
        agent = log.agent(accident, initial={"n": 0})
        write(agent, range(1, 6))
        ACCIDENTS[accident](folder)
        write(agent, range(6, 11))
        assert log.status().pending == (12 if accident == "replaced" else 11)
        with statelog.Log(module_server.url, journal=folder) as other:
            with pytest.raises(statelog.AgentBusy):
                other.agent(accident)
            assert other.flush()
            assert not other.status().lost
    assert [history.state(accident, version) for version in range(11)] == [{"n": n} for n in range(11)]
    assert "goes on with all that could be saved" in caplog.text


def test_a_shipping_log_goes_on_after_its_folder_is_deleted(module_server, tmp_path):
    with statelog.Log(module_server.url, journal=tmp_path / "journal", durability="delivered") as log:
        agent = log.agent("shipping", initial={"n": 0})
        for number in range(1, 4):
            shutil.rmtree(tmp_path / "journal")
            agent.record({"n": number})
            assert statelog.History(module_server.url).state("shipping") == {"n": number}
        agent.undo()
        assert (agent.state, log.flush()) == ({"n": 2}, True)
        shutil.rmtree(tmp_path / "journal")
    assert not (tmp_path / "journal").exists()


def test_where_the_folder_cannot_come_back_records_are_refused_and_the_rest_ships(module_server, tmp_path):
    folder, url = tmp_path / "journal", f"http://127.0.0.1:{free_port()}"
    with statelog.Log(url, journal=folder) as log:
        agent = log.agent("refused", initial={"n": 0})
        write(agent, [1, 2])
        with log._delivery.journal.database.lock:
            shutil.rmtree(folder)
            folder.touch()
        with pytest.raises(statelog.JournalError, match="cannot be used"):
            agent.record({"n": "refused"})
        assert (agent.state, "cannot be used" in log.status().error) == ({"n": 2}, True)
        log._delivery.shipper._transport._http.url = module_server.url
        assert log.flush()
        assert stored_versions(module_server, "refused") == {0, 1, 2}
        folder.unlink()
        assert (agent.record({"n": 3}), log.flush(), log.status().error) == (3, True, None)
    assert statelog.History(module_server.url).state("refused") == {"n": 3}


@pytest.mark.parametrize("accident", ["folder", "file"])
def test_processes_that_share_the_folder_all_go_on(module_server, tmp_path, accident):
    folder, names = tmp_path / "journal", [f"{accident}-{n}" for n in range(2)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    others = [subprocess.Popen([sys.executable, "-c", OTHER_WRITER, folder, name], **pipes) for name in names]
    try:
        [other.stdout.readline() for other in others]
        for number in range(1, 10):
            if number % 3 == 0:
                ACCIDENTS[accident](folder)
            [other.stdin.write(f"{number}\n") for other in others]
            assert [int(other.stdout.readline()) for other in others] == [number, number]
    finally:
        for other in others:
            other.kill()
            other.communicate()
    assert "Shipped 20 records" in module_server.cli("ship", folder).stdout
    assert [stored_versions(module_server, name) for name in names] == [set(range(10))] * 2


@pytest.mark.parametrize(("kind", "padding"), [("leaf", 0), ("overflow", 1000)])
def test_a_zeroed_page_is_named_and_the_open_agent_heals(module_server, tmp_path, caplog, kind, padding):
    history = statelog.History(module_server.url)
    with statelog.Log(journal=tmp_path) as writing:
        agent = writing.agent(kind, initial={"n": 0})
        write(agent, range(1, 101), padding)
        zero_middle_page_of(tmp_path, "records", kind)
        with statelog.Log(module_server.url, journal=tmp_path) as shipping:
            assert not shipping.flush()
            lost = lost_versions(status := shipping.status())
            assert 0 < len(lost) < 30
            assert stored_versions(module_server, kind) == set(range(101)) - lost
            [kept] = tmp_path.glob("damaged-*")
            assert (kept / "journal.db").stat().st_size > 10 * PAGE
            assert str(kept) in status.error and status.error in caplog.text
            assert not writing.flush()
            assert shipping.flush()
    assert history.state(kind) == agent.state
    with pytest.raises(statelog.BrokenChain, match="is missing"):
        history.state(kind, max(lost) + 1 if kind == "leaf" else min(lost))
    with statelog.Log(module_server.url, journal=tmp_path) as log:
        assert log.agent(kind).state == agent.state
        assert (lost_versions(log.status()), log.status().error) == (lost, None)


def test_whichever_page_is_zeroed_each_record_ships_or_is_named(module_server, tmp_path):
    with statelog.Log(journal=tmp_path / "whole") as log:
        write(log.agent("whole", initial={"n": 0}), range(1, 61))
    for page in range(1, (tmp_path / "whole/journal.db").stat().st_size // PAGE + 1):
        folder, name = tmp_path / str(page), f"page-{page}"
        with statelog.Log(journal=folder) as log:
            write(log.agent(name, initial={"n": 0}), range(1, 61))
        zero_page(folder, page)
        with statelog.Log(module_server.url, journal=folder) as log:
            log.agent(f"after-{page}", initial={})
            status, stored = log.ship(), stored_versions(module_server, name)
            assert stored_versions(module_server, f"after-{page}") == {0}
            if page == 1:
                assert [loss.agent_id for loss in status.lost] == [None]
            else:
                assert stored == set(range(61)) - lost_versions(status), page


def test_a_file_overwritten_in_place_by_an_older_copy(module_server, tmp_path):
    folder, file, copy = tmp_path / "journal", tmp_path / "journal/journal.db", tmp_path / "copy.db"
    with statelog.Log(journal=folder) as log:
        agent = log.agent("overwritten", initial={"n": 0})
        for numbers, source, target in ((range(1, 600), file, copy), (range(600, 1500), copy, file)):
            write(agent, numbers)
            subprocess.run(["cp", source, target], check=True)
        write(agent, range(1500, 2500))
    with statelog.Log(module_server.url, journal=folder) as log:
        status = log.ship()
        stored = stored_versions(module_server, "overwritten")
        unnamed = set(range(2500)) - stored - lost_versions(status)
        assert status.lost and (not unnamed or None in [loss.agent_id for loss in status.lost])
        assert stored >= {*range(100), *range(2000, 2500)}
        assert log.agent("overwritten").state == {"n": 2499}


def test_a_closed_agent_that_lost_records_is_not_resumed_to_a_wrong_state(module_server, tmp_path):
    with statelog.Log(journal=tmp_path) as log:
        write(log.agent("closed", initial={"n": 0}), range(1, 101))
    zero_middle_page_of(tmp_path, "records", "leaf")
    shipped = module_server.cli("ship", tmp_path)
    assert (shipped.returncode, "agent 'closed' are lost" in " ".join(shipped.stderr.split())) == (1, True)
    for url in (None, module_server.url):
        with statelog.Log(url, journal=tmp_path) as log, pytest.raises(statelog.BrokenChain):
            log.agent("closed", initial={})


def test_delivered_records_that_were_damaged_are_fetched_again(module_server, tmp_path):
    with statelog.Log(module_server.url, journal=tmp_path) as log:
        write(log.agent("fetched", initial={"n": 0}), range(1, 101))
        assert log.flush()
    zero_middle_page_of(tmp_path, "records", "leaf")
    with statelog.Log(module_server.url, journal=tmp_path) as log:
        assert (log.agent("fetched").state, log.flush(), log.status().lost) == ({"n": 100}, True, [])


def test_a_salvage_that_was_cut_off_is_finished_by_the_next_process(tmp_path):
    with statelog.Log(journal=tmp_path) as log:
        write(log.agent("a", initial={"n": 0}), [1, 2])
    (tmp_path / "salvaging-1").mkdir()
    (tmp_path / "journal.db").rename(tmp_path / "salvaging-1/journal.db")
    with statelog.Log(journal=tmp_path) as log:
        assert journals.replayed(log, "a") == [{"n": 0}, {"n": 1}, {"n": 2}]
    assert (tmp_path / "damaged-1/journal.db").exists()

"""The manual's examples work. A block marked `py` is a fragment; one marked `python` is run."""

import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest

import statelog
from statelog_processors.rules.loader import DEFAULT_RULES, KINDS, load_rules, parse_rules
from statelog_server.cli import build
from tests.support.kafka import require_kafka
from tests.support.programs import free_port, require
from tests.support.server import environment

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def headings(page):
    """As GitHub spells them in a link."""
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def having(language, start=""):
    chosen = [page for page in PAGES if any(each.startswith(start) for each in blocks(page, language))]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def run(server, folder, *command):
    command = [str(part).replace("http://127.0.0.1:8470", server.url) for part in command]
    done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@having("python")
def test_python(page, module_server, tmp_path):
    code = "\n".join(blocks(page, "python"))
    if "LocalKafka" in code:
        require_kafka()
    run(module_server, tmp_path, sys.executable, "-c", code.replace("29092", str(free_port())))


@having("sh", "curl")
def test_curl(page, module_server, tmp_path):
    require("curl", install="curl")
    script = "\n".join(each for each in blocks(page, "sh") if each.startswith("curl"))
    assert '"error"' not in run(module_server, tmp_path, "sh", "-ec", script)


@having("sql")
def test_sql(page, module_server):
    assert all(type(statelog.History(module_server.url).sql(each)) is list for each in blocks(page, "sql"))


@having("yaml", "rules:")
def test_rules(page):
    assert all(parse_rules(each.encode()).rules for each in blocks(page, "yaml") if each.startswith("rules:"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("statelog "):
            command, words = build(), shlex.split(line, comments=True)[1:]
            words = list(takewhile(lambda word: word not in ("|", ">"), words))
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("statelog", words)
    for name, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not heading or heading in headings(target), f"{name}#{heading}"


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text()
    names = (page.relative_to(ROOT / "docs") for page in PAGES[2:] if page.name != "README.md")
    assert [name for name in names if f"({name})" not in index] == []


def test_every_command_and_rule_kind_is_in_the_manual():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in build().commands if f"statelog {name}" not in text] == []
    assert [kind for kind in KINDS if f"`{kind}`" not in text] == []
    assert load_rules(ROOT / "infra/rules/rules.yml").stamp == parse_rules(DEFAULT_RULES).stamp


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("langgraph_agent", "tools find_order /messages/2"),
        ("openai_agent", 'tool_call find_order {"order":"7"}'),
        ("pydantic_ai_agent", 'tool_call find_order {"order":"7"}'),
        ("google_adk_agent", 'tool_call find_order {"order":"7"}'),
        ("tool_loop", "Loop at version 3"),
        ("full_agent", "Resumed"),
    ],
)
def test_an_example_runs_twice(name, words, module_server, tmp_path):
    command = sys.executable, ROOT / "examples" / f"{name}.py", module_server.url
    assert words in [run(module_server, tmp_path, *command) for _ in range(2)][1]

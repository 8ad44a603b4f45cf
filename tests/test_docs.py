"""The manual's commands and examples run as they are written."""

import os
import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest

from benchmarks.catches import faults_by_kind
from layerproof.cli.app import app, run
from layerproof.settings import load_settings
from layerproof.settings.reference import with_table

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "guides"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("layerproof ")]


def wording(output):
    """Without the processor, the figures and the line breaks, which vary with the machine."""
    output = re.sub(r"on cpu \(.*?\)", "on cpu", output)
    return " ".join(re.sub(r"(\d+ min )?\d[\d.,]*(?<![.,])(e-\d+)?", "0", output).split())


README_COMMANDS = [each for each in commands(ROOT / "README.md") if each != ["demo"]]  # which has a test of its own


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", README_COMMANDS, ids=lambda arguments: arguments[0])
def test_the_readmes_commands_pass(arguments, in_a_clone, request):
    if arguments[0] == "validate":
        request.getfixturevalue("prefect_server")
    assert run(arguments) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for arguments in commands(page):
        own = list(takewhile(lambda word: word not in (">", "|", "&&", "&"), arguments))
        assert app.parse_args(own, exit_on_error=False)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guides_commands_print_what_it_quotes(guide, in_a_clone, prefect_server):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    steps = re.findall(r"```sh\n(.*?)```(?:(?:(?!```).)*```text\n(.*?)```)?", guide.read_text(), re.DOTALL)
    assert steps
    for script, quoted in steps:
        done = subprocess.run(["bash", "-ec", script], env=environment, capture_output=True, text=True)
        assert done.returncode == quoted.startswith("FAIL"), done.stdout + done.stderr
        assert [line for line in quoted.splitlines() if wording(line) not in wording(done.stdout)] == [], done.stdout


@pytest.mark.slow
def test_the_python_example_runs(in_a_clone):
    Path("example.py").write_text(blocks(ROOT / "docs/api.md", "python")[0])
    assert subprocess.run([sys.executable, "example.py"], capture_output=True, text=True).stdout == "pass\n"


def test_the_example_config_loads(tmp_path):
    (tmp_path / "release.yaml").write_text(blocks(ROOT / "docs/configuration.md", "yaml")[0])
    assert load_settings(tmp_path / "release.yaml").rules["dead-expert"] == "error"


def test_the_table_of_settings_is_current():
    page = (ROOT / "docs/configuration.md").read_text()
    assert with_table(page) == page, "run: make docs"
    assert "| None |" not in page, "every setting needs a docstring"


def test_the_table_of_what_is_caught_counts_every_planted_fault():
    rows = re.findall(r"^\| (.+?) \| (\d+) \|", (ROOT / "docs/coverage.md").read_text(), re.MULTILINE)
    counts = [(kind, str(len(faults))) for kind, faults in faults_by_kind().items()]
    assert rows == counts, "run: python -m benchmarks.catches"

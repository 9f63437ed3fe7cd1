"""The manual's snippets run, its links lead somewhere, and every command explains itself."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from support.devices import LOOPBACK

from thunkwright.cli import main

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def follow(tmp_path_factory, pytestconfig):
    """Runs a page in a fresh folder, which holds `support/files/` and what a checkout offers."""
    environment = (
        os.environ
        | LOOPBACK
        | {
            "HYDRA_IFACE": "lo",  # as `mpiexec -iface lo`
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONDONTWRITEBYTECODE": "",  # or most of the time would go on imports
            "PYTHONPYCACHEPREFIX": str(pytestconfig.cache.mkdir("bytecode")),
            "THUNKWRIGHT_CACHE": str(tmp_path_factory.mktemp("cache")),
        }
    )

    def run(page):
        folder = shutil.copytree(HERE / "files", tmp_path_factory.mktemp(page.stem), dirs_exist_ok=True)
        for name in "examples", "benchmarks", "fuzz", "scripts":
            shutil.copytree(CHECKOUT / name, folder / name)
        command = [sys.executable, HERE / "follow.py", page]
        return subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
        )

    return run


@each_page
def test_snippets_run(page, follow):
    text = page.read_text(encoding="utf-8")
    assert not re.search("```(bash|shell|console|py)$", text, re.MULTILINE), "only `sh` and `python` blocks are run"
    if re.search("```(sh|python)$", text, re.MULTILINE):
        done = follow(page)
        if missing := re.search(r"(?<=error\[library\]: )\w+ is not installed|mpiexec: command not found", done.stderr):
            pytest.skip(missing[0])  # `make test` installs these
        assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("```python\nx = 1\n```\n\n```sh\n# a.sh\nfalse\n```\n\n```python\nassert x and open('a.sh')\n```\n", True),
        ("```sh\npip install nothing\nfalse  # needs a GPU\nfalse  # fails\n```\n", True),
        ("```sh\nfalse | cat\ntrue\n```\n", False),
        ("```sh\ntrue  # fails\ntrue\n```\n", False),
        ("1. A list:\n\n   ```python\n   missing\n   ```\n", False),
    ],
)
def test_a_broken_snippet_is_noticed(text, passes, follow, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    assert (follow(page).returncode == 0) == passes


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("name", sorted(main.commands))
def test_a_command_explains_itself(name):
    command, result = main.commands[name], CliRunner().invoke(main, [name, "--help"])
    assert result.exit_code == 0
    summary = command.help.split("\n\n")[0]
    assert len(summary.split()) >= 4 and summary.endswith(".")
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            words = re.sub(r"\[default: .*\]", "", parameter.help or "").split()
            assert len(words) >= 3, f"{parameter.opts[-1]} does not say what it is for"
        else:
            assert parameter.human_readable_name in command.help, f"the help does not mention {parameter.name}"
    assert any(f"thunkwright {name} " in page.read_text(encoding="utf-8") for page in PAGES), "the manual omits it"

"""The page's scripts, in Chromium if it is installed."""

import html
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from support.pages import HOSTILE, hostile_module

from thunkwright.tools.explain import explain

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
TOUR = """<script>
// The document is dumped before any frame is drawn, so listings are told at once that they are in sight.
IntersectionObserver = function (tell) { this.observe = () => tell([{ isIntersecting: true }]); };
for (const title of tabs.keys()) for (const node of nodes) select(node, title);
for (const title of tabs.keys()) {
  openView(title);
  for (const button of tabs.get(title).element.querySelectorAll("button")) button.click();
}
openView("Graph");
[...document.querySelectorAll("button")].find((button) => button.textContent === "Open all").click();
openView("Passes");
document.body.dataset.toured = [...tabs.keys()];
</script>"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "page.html"
    explain(hostile_module(), path, [np.ones((64, 64), np.float32)], seconds=0)
    return path


def rendered(path):
    """The document without its scripts, and what it wrote to the console."""
    flags = [*FLAGS.split(), "disable-sync", "dump-dom", "enable-logging=stderr", f"user-data-dir={path}.profile"]
    flags += ["no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run(
        [CHROMIUM, *(f"--{flag}" for flag in flags), path.as_uri()], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return re.sub(r"(?s)<script.*?</script>", "", done.stdout), re.findall(r".*CONSOLE.*", done.stderr)


def test_the_policy_admits_the_pages_own_script_and_style(page):
    document, console = rendered(page)
    assert not console
    assert f">{html.escape(HOSTILE)}</h1>" in document and "By source line" in document


def test_every_view_and_button_works_and_shows_text_as_text(page):
    toured = page.with_name("toured.html")
    without_policy = re.sub(r"<meta http-equiv.*", "", page.read_text(), count=1)
    toured.write_text(without_policy.replace("</body>", f"{TOUR}</body>"))
    document, console = rendered(toured)
    assert not console
    assert 'data-toured="Profile,Graph,Passes,Memory,Overlap,Kernels"' in document
    assert re.search(r'class="node map opened', document) and "Not fused." in document
    assert '<span class="opcode">tanh</span>' in document
    assert "<img" not in re.sub(r'title="[^"]*"', "", document)
    assert not re.search(r"NaN|undefined|\[object", document.partition("<body")[2])

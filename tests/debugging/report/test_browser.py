"""The page's scripts, in each of Chromium and Firefox that is installed."""

import json
import re

import numpy as np
import pytest
from support.browsers import EACH_BROWSER, running, waited_for
from support.debugging import halving, tall_product
from support.pages import HOSTILE, hostile_module

from thunkwright.tools.explain import explain

# `same` is simplified away, and `x` is only ever read.
CHAIN = """ENTRY main {
  x = f32[64,64] parameter(0)
  one = f32[] constant(1)
  ones = f32[64,64] broadcast(one), dimensions={}
  same = f32[64,64] multiply(x, ones)
  step.0 = f32[64,64] exponential(same)
STEPS
}""".replace("STEPS", "\n".join(f"step.{n + 1} = f32[64,64] cholesky(step.{n}), lower=true" for n in range(12)))
LISTENER = """<script>
var problems = [];
addEventListener("error", (event) => problems.push(event.message));
</script>"""
TOUR = """<script>
for (const title of tabs.keys()) for (const node of nodes) select(node, title);
for (const title of tabs.keys()) {
  openView(title);
  for (const button of tabs.get(title).element.querySelectorAll("button")) button.click();
}
openView("Graph");
[...document.querySelectorAll("button")].find((button) => button.textContent === "Open all").click();
openView("Passes").trace("y");
document.body.dataset.toured = [...tabs.keys()];
document.body.dataset.problems = problems;
</script>"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for name, program, shapes in [
        ("hostile", hostile_module(), [(64, 64)]),
        ("chain", CHAIN, [(64, 64)]),
        ("loop", halving(), [(8,)]),
        ("phases", tall_product(), [(4096, 64), (64, 64)]),
    ]:
        explain(program, folder / f"{name}.html", [np.ones(dims, np.float32) for dims in shapes], seconds=0, threads=2)
    without_policy = re.sub(r"<meta http-equiv.*", LISTENER, (folder / "hostile.html").read_text(), count=1)
    (folder / "toured.html").write_text(without_policy.replace("</body>", f"{TOUR}</body>"))
    return folder


@pytest.fixture(scope="module", params=EACH_BROWSER)
def browser(request, tmp_path_factory):
    with running(request.param, tmp_path_factory.mktemp("profile")) as started:
        yield started


class Reader:
    """Does what a person could, and sees what they would."""

    def __init__(self, browser, pages):
        self.browser, self._pages = browser, pages

    def open(self, name, address=""):
        self.browser.open("about:blank")
        self.browser.open((self._pages / f"{name}.html").as_uri() + address)

    def each(self, selector, expression):
        shown = f"[...document.querySelectorAll({json.dumps(selector)})].filter((x) => x.getClientRects().length)"
        return self.browser.run(f"{shown}.map((x) => {expression})")

    def texts(self, selector):
        return self.each(selector, "x.textContent")

    def click(self, selector, text):
        assert any(self.each(selector, f"x.textContent.includes({json.dumps(text)}) && !x.click()"))

    def find(self, text, *keys):
        self.browser.press("/", *text, *keys, "Enter")

    def arrives_at(self, pattern):
        waited_for(lambda: re.search(pattern, self.browser.run("location.hash")))

    def sees_all_of(self, selector):
        box = "x.getBoundingClientRect()"
        inside = f"{box}.top >= 0 && {box}.left >= 0 && {box}.bottom <= innerHeight && {box}.right <= innerWidth"
        return self.each(selector, inside) == [True]


@pytest.fixture
def reader(browser, pages):
    return Reader(browser, pages)


def test_the_policy_admits_the_pages_own_script_and_style(reader):
    reader.open("hostile")
    assert reader.texts("h1") == [HOSTILE] and "By source line" in reader.texts("h2")[0]
    assert reader.each("header", "getComputedStyle(x).display") == ["flex"]


def test_every_view_and_button_works_and_shows_text_as_text(reader):
    reader.open("toured")
    waited_for(lambda: "tanh" in reader.texts(".opcode"))
    document = re.sub(r"(?s)<script.*?</script>", "", reader.browser.run("document.body.outerHTML"))
    assert 'data-toured="Profile,Graph,Passes,Memory,Overlap,Kernels" data-problems=""' in document
    assert 'class="node map opened' in document and "Not fused." in document
    assert reader.browser.run("document.images.length") == 0
    assert not re.search(r"NaN|undefined|\[object|>false<", document)


def test_a_loop_whose_turns_are_not_counted_has_no_rate(reader):
    reader.open("loop")
    assert reader.texts(".unknown") and not [text for text in reader.texts(".tile .value") if text.startswith("0 G")]


def test_an_op_in_a_loop_that_is_one_kernel_has_a_time_and_leads_to_its_code(reader):
    reader.open("loop")
    reader.click("tr.pick", "model.py:2")
    assert reader.texts("aside h2") == ["less×"] and "estimated part" in reader.texts("aside dl")[0]
    reader.click("aside button", "Kernels")
    reader.arrives_at("kernel=loop")
    waited_for(lambda: "less" in reader.texts(".panes .lit"))


def test_a_kernels_ops_stand_beside_its_assembly_by_stage_and_phase(reader):
    reader.open("phases", "#kernels")
    assert any("phase 2 of 2: joins" in text for text in reader.texts(".index button"))
    reader.click(".index button", "phase 1 of 2")
    ops, assembly = waited_for(lambda: all(texts := reader.texts(".panes .listing")) and texts)
    assert re.search(r"stage \d of \d: matmul +d = .* dot\(.*stage \d of \d: reduce", ops) and ".LBB" in assembly


def test_search_leads_from_a_name_that_is_gone_to_the_pass_that_removed_it(reader):
    reader.open("chain")
    reader.find("%same,")
    assert reader.texts(".column.lit b") == ["input", "simplify"]
    assert "".join(reader.texts(".column.lit .change")) == "removed same"
    assert reader.sees_all_of(".column.lit:not(:first-child) .heading")


def test_passes_that_only_mention_a_name_are_not_lit(reader):
    reader.open("chain", "#passes?name=x")
    assert reader.texts(".column.lit b") == ["input"]


def test_search_works_by_keyboard_and_zooms_to_what_it_finds(reader):
    reader.open("chain", "#graph")
    for _ in range(5):
        reader.click(".toolbar button", "−")
    reader.browser.press("/", *"step", "ArrowDown", "ArrowDown", "ArrowUp")
    names, [chosen] = reader.texts(".found code"), reader.texts(".found [aria-selected=true] code")
    reader.browser.press("Enter")
    assert chosen == names[1] and reader.texts("aside h2") == [f"{chosen}×"]
    assert reader.sees_all_of(".node.selected")
    assert reader.each(".node.selected > .frame", "x.getBoundingClientRect().height")[0] >= 34


def test_back_and_reload_keep_the_place(reader):
    def place():
        scrolled = reader.each(".graph", "[Math.round(x.scrollTop), x.firstChild.getAttribute('width')]")
        return reader.texts("nav [aria-selected=true], aside h2, .node.opened > .title"), scrolled

    reader.open("chain", "#graph")
    reader.find("exponential")
    reader.click(".toolbar button", "+")
    reader.each(".graph", "x.scrollTop += 77")
    before = place()
    assert before[0] == ["Graph", "step.0", "step.0×"]
    waited_for(lambda: reader.browser.run("Math.round(history.state.scrolls[0][1])") == before[1][0][0])
    reader.find("same")
    reader.arrives_at("name=same")
    reader.browser.reload()
    assert reader.texts(".column.lit b") == ["input", "simplify"]
    reader.browser.run("history.back()")
    reader.arrives_at("#graph")
    assert place() == before
    reader.browser.reload()
    assert place() == before


def test_an_address_that_names_nothing_opens_the_view(reader):
    for view in "Graph", "Kernels", "Passes":
        reader.open("loop", f"#{view.lower()}?node=%&of=__proto__&in=no&kernel=no&name=constructor")
        assert reader.texts("nav [aria-selected=true]") == [view]
        assert "of=" not in reader.browser.run("location.hash")

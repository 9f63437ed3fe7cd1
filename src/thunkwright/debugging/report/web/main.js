// The header, the search box, and the choice of view, which the address remembers.

const MOST_FOUND = 30;
const applies = {
  Profile: data.memory,
  Graph: nodes.length,
  Passes: true,
  Memory: data.memory,
  Overlap: data.overlap.length,
  Kernels: data.memory,
};
const tabs = new Map(
  Object.keys(applies)
    .filter((title) => applies[title])
    .map((title) => [
      title,
      {
        button: h("button", { role: "tab", onclick: () => openView(title) }, title),
        element: h(".view", { hidden: "" }),
      },
    ]),
);
let shownView = null;
const currentView = () => shownView;

function openView(title) {
  shownView = title;
  for (const [other, { button, element }] of tabs) {
    element.hidden = other !== title;
    button.setAttribute("aria-selected", other === title);
  }
  const tab = tabs.get(title);
  tab.view ??= views.get(title)(tab.element) ?? {}; // a view is built when it is first opened
  if (selection.node) tab.view.reveal?.(selection.node);
  if (location.hash !== `#${title.toLowerCase()}`) location.replace(`#${title.toLowerCase()}`);
}

function followAddress() {
  const asked = [...tabs.keys()].find((title) => location.hash === `#${title.toLowerCase()}`);
  const title = asked ?? (data.profile ? "Profile" : nodes.length ? "Graph" : "Passes");
  if (title !== shownView) openView(title);
}

function searchBox() {
  const found = h(".found", { hidden: "", onpointerdown: (event) => event.preventDefault() });
  const input = h("input", {
    type: "search",
    placeholder: "Find a name, op, shape or line  /",
    oninput: search,
    onfocus: search,
    onkeydown,
    onblur: () => (found.hidden = true),
  });

  function search() {
    const asked = input.value.trim().toLowerCase();
    const words = asked.split(/\s+/);
    const matches = asked
      ? nodes.filter((node) => {
          node.words ??= [node.name, node.label, node.shape, node.origin, node.source?.place, node.source?.code]
            .join(" ")
            .toLowerCase();
          return words.every((word) => node.words.includes(word));
        })
      : [];
    const rank = (node) => (node.name.toLowerCase() === asked ? 0 : 2) + !!node.scope.fused;
    matches.sort((a, b) => rank(a) - rank(b) || (b.work?.seconds ?? 0) - (a.work?.seconds ?? 0));
    const go = (node) => (input.blur(), select(node, tabs.get(shownView).view.reveal ? shownView : "Graph"));
    refill(
      found,
      matches
        .slice(0, MOST_FOUND)
        .map((node) =>
          h(
            "button",
            { onclick: () => go(node) },
            swatch(node.kind),
            h("code", node.name),
            h("span.note", `${node.label} · ${node.shape}`),
          ),
        ),
      h(
        ".note",
        matches.length > MOST_FOUND
          ? `and ${asCount(matches.length - MOST_FOUND)} more`
          : matches.length
            ? ""
            : "Nothing in the final module matches.",
      ),
    );
    found.hidden = !asked;
  }

  function onkeydown(event) {
    if (event.key === "Enter") found.querySelector("button")?.click();
  }

  addEventListener("keydown", (event) => {
    if (event.key === "Escape") {
      input.blur();
      select(null);
    }
    if (event.key === "/" && event.target !== input) {
      event.preventDefault();
      input.select();
    }
  });
  return h(".search", input, found);
}

filled(
  document.body,
  [],
  [
    h(
      "header",
      h(".about", h("h1", data.name), h(".note", data.facts.join(" · "))),
      h(
        "nav",
        { role: "tablist" },
        [...tabs.values()].map((tab) => tab.button),
      ),
      nodes.length > 0 && searchBox(),
    ),
    data.failure && h("pre.failure", data.failure),
    h(
      "main",
      [...tabs.values()].map((tab) => tab.element),
      inspector(),
    ),
  ],
);
addEventListener("hashchange", followAddress);
followAddress();

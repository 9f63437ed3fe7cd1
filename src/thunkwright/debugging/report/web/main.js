// The header, and the choice of view.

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

/** Gives what the view returned when it was built. */
function openView(title, revealing = selection.node) {
  shownView = title;
  for (const [other, { button, element }] of tabs) {
    element.hidden = other !== title;
    button.setAttribute("aria-selected", other === title);
  }
  const tab = tabs.get(title);
  tab.view ??= views.get(title)(tab.element) ?? {}; // a view is built when it is first opened
  if (revealing) tab.view.reveal?.(revealing);
  return tab.view;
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
      searchBox(),
    ),
    data.failure && h("pre.failure", data.failure),
    h(
      "main",
      [...tabs.values()].map((tab) => tab.element),
      inspector(),
    ),
  ],
);
keepPlaces();

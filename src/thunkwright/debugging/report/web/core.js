// What every view uses: the data, elements, numbers as text, and the selection.

const data = JSON.parse(document.getElementById("data").textContent);
const { nodes, scopes } = data;

// The data refers to things by number. Here the numbers become objects.
nodes.forEach((node, id) => Object.assign(node, { id, users: [] }));
for (const scope of scopes) {
  scope.nodes = scope.nodes.map((id) => nodes[id]);
  for (const node of scope.nodes) node.scope = scope;
}
for (const node of nodes) {
  node.calls = (node.calls ?? []).map((id) => scopes[id]);
  for (const scope of node.calls) scope.caller ??= node;
  node.source = data.sources[node.source];
  node.inputs ??= [];
  for (const edge of node.inputs) {
    Object.assign(edge, { from: nodes[edge.from], to: node });
    edge.from.users.push(edge);
  }
}

/** The node that runs this one: itself, or the fusion that it is in. */
const outer = (node) => (node.scope.fused ? node.scope.caller : node);

/** The nodes that run this one, from itself outwards: its fusion, its loop, and so on. */
function* enclosing(node) {
  for (; node; node = node.scope.caller) yield node;
}

/** Of an op in a fusion of several stages. */
function stageTitle(node) {
  const { stages } = outer(node);
  return node.stage !== undefined && stages.length > 1 && `${node.stage + 1} of ${stages.length}: ${stages[node.stage]}`;
}

const named = new Map();
for (const fused of [false, true]) {
  for (const node of nodes) if (!!node.scope.fused === fused && !named.has(node.name)) named.set(node.name, node);
}

// Strings only ever become text nodes or plain attributes, so nothing in the data is read as markup.
function filled(element, classes, children) {
  for (const name of classes) if (name) element.classList.add(name);
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node || typeof child === "string") element.append(child);
    else if (child) {
      for (const [key, value] of Object.entries(child)) {
        if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
        else if (key === "style") Object.assign(element.style, value);
        else element.setAttribute(key, value);
      }
    }
  }
  return element;
}

/** `h("td.number", {title}, "text", child)`. What is false or missing is left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElement(tag || "div"), classes, children);
}

function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

function refill(element, ...children) {
  element.replaceChildren();
  return filled(element, [], children);
}

function scaled(value, step, units) {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= step;
  return `${Number(value.toPrecision(3))} ${units[unit]}`;
}
const asTime = (seconds) => scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]);
const asBytes = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const asCount = (number) => number.toLocaleString("en-US");
const asPercent = (part) => `${(100 * part).toFixed(part < 0.0995 ? 1 : 0)}%`;
const counted = (number, noun, plural = `${noun}s`) => `${asCount(number)} ${number === 1 ? noun : plural}`;
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const largest = (items, of) => items.reduce((most, item) => Math.max(most, of(item)), 0);

const selection = { node: null, watchers: [] };
// By title, a function that fills an element. It may return any of these:
// - reveal(node) brings a node into sight;
// - spot() says in a few strings what is shown, for the address, and detail() says the rest;
// - restore(spot, detail) goes back there.
const views = new Map();

/** With `view`, go there and bring the node into sight. */
function select(node, view) {
  selection.node = node;
  for (const watcher of selection.watchers) watcher(node);
  if (view) openView(view);
}

const nodeLink = (node) =>
  h(
    "button.link",
    { onclick: (event) => (event.stopPropagation(), select(node, currentView())) },
    swatch(node.kind),
    node.name,
  );
const swatch = (kind) => h(`span.swatch.${kind}`);
const bar = (part, kind = "accent") => h(".bar", h(`.${kind}`, { style: { width: `${Math.min(100, 100 * part)}%` } }));
const tile = (label, value, note) => h(".tile", h(".label", label), h(".value", value), h(".note", note));
const section = (title, note, ...body) => h("section", h("h2", title, h("span.note", note)), body);
const sourceText = (source) =>
  source
    ? [h("span.place", { title: source.file }, source.place), h("code", source.code)]
    : h("span.note", "no source line");

const KINDS = {
  matmul: "matmul",
  reduce: "reduction",
  map: "elementwise",
  move: "data movement",
  library: "other kernel",
  communication: "communication",
  control: "control flow",
  idle: "waiting",
};
const legend = (kinds) =>
  h(
    ".legend",
    Object.keys(KINDS).map((kind) => kinds.has(kind) && h("span", swatch(kind), KINDS[kind])),
  );

/** What makes an element that is no button work by mouse and by keyboard. */
const pressable = (pressed) => ({
  tabindex: 0,
  onclick: pressed,
  onkeydown: (event) => event.key === "Enter" && event.target === event.currentTarget && pressed(),
});

/**
 * Each column is [heading, cell of a row, class]. Long tables grow on request.
 * Rows come into sight in the order of their `rank`, if they have one.
 */
function table(rows, columns, nodeOf = () => null, first = 12) {
  const body = h("tbody");
  const more = h("button.more", { onclick: () => show(200) });
  const made = [];
  let shown = 0;
  function line(row) {
    const node = nodeOf(row);
    const cells = columns.map(([, cell, kind = ""]) => h(`td.${kind}`, cell(row)));
    return h(node ? "tr.pick" : "tr", node && pressable(() => select(node)), cells);
  }
  function show(count) {
    shown += count;
    refill(
      body,
      rows.map((row, n) => (row.rank ?? n) < shown && (made[n] ??= line(row))),
    );
    more.textContent = `${asCount(rows.length - body.children.length)} more`;
    more.hidden = rows.length === body.children.length;
  }
  show(first);
  const headings = columns.map(([title, , kind = ""]) => h(`th.${kind}`, title));
  return h(".card", h("table", h("thead", h("tr", headings)), body), more);
}

/** Buttons of which one is pressed. */
function choice(titles, chosen, first = 0) {
  function press(number) {
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === number));
  }
  const buttons = titles.map((title, number) => h("button", { onclick: () => (press(number), chosen(number)) }, title));
  press(first);
  return Object.assign(h(".choice", buttons), { press });
}

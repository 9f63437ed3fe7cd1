// The search box. It finds the nodes of the final module, and the name of any instruction that a pass has seen.

const MOST_FOUND = 30;

function matchingNodes(words, asked) {
  const matches = nodes.filter((node) => {
    const { name, label, shape, origin, source } = node;
    node.words ??= [name, label, shape, origin, source?.place, source?.code].join(" ").toLowerCase();
    return words.every((word) => node.words.includes(word));
  });
  matches.sort((a, b) => !!a.scope.fused - !!b.scope.fused || (b.work?.seconds ?? 0) - (a.work?.seconds ?? 0));
  return matches.map((node) => ({
    isExact: node.name.toLowerCase() === asked,
    kind: node.kind,
    name: node.name,
    note: `${node.label} · ${node.shape}`,
    go: () => select(node, tabs.get(currentView()).view.reveal ? currentView() : "Graph"),
  }));
}

/** The very name leads to each pass that changed it, the last first. A part of one that no node has leads to the last. */
function matchingHistories(words, asked) {
  return [...histories].flatMap(([name, history]) => {
    const isExact = name.toLowerCase() === asked;
    if (!isExact && (named.has(name) || !words.every((word) => name.toLowerCase().includes(word)))) return [];
    return [...history]
      .toReversed()
      .slice(0, isExact ? undefined : 1)
      .map(([pass, change]) => ({
        isExact,
        kind: "input",
        name,
        note: pass ? `${change} by ${data.passes[pass].name}` : "in the input",
        go: () => (select(null), openView("Passes").trace(name, pass)),
      }));
  });
}

function searchResults(text) {
  const words = text
    .toLowerCase()
    .split(/\s+/)
    .map((word) => word.replace(/^%|,$/g, "")) // as pasted from HLO text
    .filter(Boolean);
  if (!words.length) return [];
  const found = [matchingNodes, matchingHistories].flatMap((matching) => matching(words, words.join(" ")));
  return found.sort((a, b) => b.isExact - a.isExact);
}

function searchBox() {
  const list = h(".found", { id: "found", role: "listbox", hidden: "", onpointerdown: (event) => event.preventDefault() });
  const input = h("input", {
    type: "search",
    role: "combobox",
    "aria-controls": "found",
    placeholder: "Find a name, op, shape or line  /",
    oninput: search,
    onfocus: search,
    onkeydown,
    onblur: () => showList(false),
  });
  let [options, active] = [[], 0];

  function showList(isShown) {
    list.hidden = !isShown;
    input.setAttribute("aria-expanded", isShown);
  }

  function activate(number) {
    if (!options.length) return;
    active = (number + options.length) % options.length;
    options.forEach((option, n) => option.setAttribute("aria-selected", n === active));
    input.setAttribute("aria-activedescendant", options[active].id);
    options[active].scrollIntoView({ block: "nearest" });
  }

  function search() {
    const found = searchResults(input.value);
    options = found.slice(0, MOST_FOUND).map(({ kind, name, note, go }, n) => {
      const attributes = { id: `found-${n}`, role: "option", tabindex: -1, onclick: () => (input.blur(), go()) };
      return h("button", attributes, swatch(kind), h("code", name), h("span.note", note));
    });
    const others = found.length > MOST_FOUND && `and ${asCount(found.length - MOST_FOUND)} more`;
    refill(list, options, h(".note", found.length ? others : "Nothing matches."));
    showList(input.value.trim() !== "");
    activate(0);
  }

  function onkeydown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) {
      event.preventDefault();
      activate(active + step);
    }
    if (event.key === "Enter") options[active]?.click();
  }

  addEventListener("keydown", (event) => {
    if (event.key === "Escape") {
      input.blur();
      select(null);
    }
    if (event.key === "/" && event.target !== input) {
      event.preventDefault();
      input.focus();
      input.select();
    }
  });
  return h(".search", input, list);
}

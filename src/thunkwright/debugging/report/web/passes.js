// A column for each pass that changed the module, through to the assembly. Passes that changed nothing are folded.

const CONTEXT = 2; // lines round a change
const definedBy = (line) => line.match(/^ {2}(?:ROOT )?(\S+) = /)?.[1];

// By the name of an instruction: the number of each pass that made, changed or removed it, and which it did.
const histories = new Map();
data.passes.forEach((pass, number) => {
  for (const [name, change] of pass.changes) {
    if (!histories.has(name)) histories.set(name, new Map());
    histories.get(name).set(number, change);
  }
});

/** The text after a pass, and the rows of its diff. */
function applied(before, edits) {
  const [rows, after] = [[], []];
  const keep = (lines) => lines.forEach((text) => (rows.push({ text }), after.push(text)));
  let place = 0;
  for (const [kept, dropped, added] of edits) {
    keep(before.slice(place, (place += kept)));
    const removed = before.slice(place, (place += dropped));
    const partners = (lines) => new Map(lines.filter(definedBy).map((line) => [definedBy(line), line]));
    for (const [kind, lines, others] of [
      ["removed", removed, partners(added)],
      ["added", added, partners(removed)],
    ]) {
      for (const text of lines) rows.push({ text, kind, other: others.get(definedBy(text)) });
    }
    for (const text of added) after.push(text);
  }
  keep(before.slice(place));
  return [after, rows];
}

function changesOnly(rows) {
  const shown = [];
  let skipped = 0;
  const gap = () => skipped && shown.push({ kind: "gap", text: `  ⋯ ${counted(skipped, "line")}` });
  rows.forEach((row, n) => {
    if (rows.slice(Math.max(0, n - CONTEXT), n + CONTEXT + 1).some((near) => near.kind)) {
      gap();
      shown.push(row);
      skipped = 0;
    } else skipped++;
  });
  gap();
  return shown;
}

views.set("Passes", (element) => {
  const columns = [];
  const strip = h(".columns");
  let [lit, mode] = [null, 0];

  /** A pass is lit if it changed the instruction. For any other word, it is lit if a line that it changed has it. */
  function light(word, from) {
    lit = word;
    const history = histories.get(word);
    const inChange = (row) => isChange(row) && row.text.includes(word) && wordsOf(row.text).includes(word);
    for (const column of columns) {
      const { element, text, pass, rows, change } = column;
      const isThere = text.light(word, column !== from);
      const isPass = pass !== undefined && (history || pass > 0);
      element.classList.toggle("lit", !isPass ? isThere : history ? history.has(pass) : isThere && rows.some(inChange));
      change.textContent = pass > 0 && history?.has(pass) ? `${history.get(pass)} ${word}` : "";
    }
  }

  function addColumn(title, seconds, notes, rowsFor, pass) {
    const column = { rowsFor, pass, change: h("span.note.change") };
    column.text = listing((word) => {
      light(word === lit ? null : word, column);
      if (lit && named.has(lit) && selection.node) select(named.get(lit));
    });
    const fold = () => column.element.classList.toggle("folded");
    column.element = h(
      ".column",
      h(
        "button.heading",
        { onclick: fold, title: "Fold or unfold" },
        h("b", title),
        seconds > 0 && h("span.note", asTime(seconds)),
        column.change,
      ),
      h(".notes", notes),
      column.text,
    );
    columns.push(column);
    strip.append(column.element);
    return column.element;
  }

  function addIdle(pass) {
    if (!strip.lastChild.matches(".unchanged")) {
      const idle = h(
        ".column.unchanged.folded",
        h("button.heading", { onclick: () => idle.classList.toggle("folded") }),
        h("ul"),
      );
      strip.append(Object.assign(idle, { seconds: 0 }));
    }
    const idle = strip.lastChild;
    const [heading, list] = idle.children;
    list.append(h("li", h("span", pass.name), h("span.note", asTime(pass.seconds)), chips(pass)));
    idle.seconds += pass.seconds;
    const what = list.children.length > 1 ? `${list.children.length} passes` : pass.name;
    refill(heading, `${what} changed nothing`, h("span.note", asTime(idle.seconds)));
    return idle;
  }

  const chips = (pass) => [
    pass.metrics.map(([key, value]) => h("span.chip.metric", `${key} = ${asCount(value)}`)),
    pass.rules.map(([rule, times]) => h("span.chip", `${rule} ×${asCount(times)}`)),
  ];

  let [lines, size] = [[], 0];
  const places = data.passes.map((pass, number) => {
    if (number && !pass.edits.length) return addIdle(pass);
    const [after, rows] = applied(lines, pass.edits);
    const [added, removed] = [sum(pass.edits, (edit) => edit[2].length), sum(pass.edits, (edit) => edit[1])];
    const notes = number
      ? [
          h("span.plus", `+${asCount(added)}`),
          h("span.minus", `−${asCount(removed)}`),
          h("span.note", `${asCount(size)} → ${counted(pass.instructions, "instruction")}, in ${pass.pipeline}`),
          chips(pass),
        ]
      : h("span.note", counted(pass.instructions, "instruction"));
    [lines, size] = [after, pass.instructions];
    const whole = () => after.map((text) => ({ text }));
    return number
      ? addColumn(pass.name, pass.seconds, notes, () => [() => changesOnly(rows), () => rows, whole][mode](), number)
      : addColumn("input", 0, notes, whole, number);
  });
  if (data.thunks) {
    addColumn("thunks", 0, h("span.note", "Each buffer is shape@allocation+offset."), () => plainRows(data.thunks));
    const titled = (kernel) => [
      { kind: "title", text: `${kernel.name} ${kernel.nodes.map((node) => node.name).join(" ")}` },
      ...assemblyRows(kernel),
    ];
    addColumn(data.language, 0, h("span.note", counted(data.kernels.length, "function")), () =>
      data.kernels.flatMap(titled),
    );
  }

  function show() {
    for (const column of columns) column.text.show((column.rows = column.rowsFor()));
    light(lit);
  }

  function goTo(place) {
    place.classList.remove("folded");
    place.scrollIntoView({ inline: "center", block: "nearest" });
  }

  const modes = choice(["Changes", "Changes in full text", "Text only"], (number) => ((mode = number), show()));
  const total = sum(data.passes, (pass) => pass.seconds);
  const times = data.passes.map((pass, number) =>
    h(
      `button.${pass.edits.length ? "changed" : ""}`,
      {
        style: { flexGrow: pass.seconds / total },
        title: `${pass.name}: ${asTime(pass.seconds)}`,
        onclick: () => goTo(places[number]),
      },
      pass.seconds > 0.04 * total && pass.name,
    ),
  );
  refill(
    element,
    h(
      ".toolbar",
      modes,
      h(
        "span.note",
        `${counted(data.passes.length - 1, "pass", "passes")} took ${asTime(total)}. Click a name to light the passes that changed it.`,
      ),
    ),
    h(".times", times.slice(1)),
    strip,
  );
  show();

  /** Go to a pass that changed the instruction: by default, the first. */
  function trace(name, pass = [...(histories.get(name)?.keys() ?? [])].find((number) => number > 0) ?? 0) {
    light(name);
    goTo(places[pass]);
  }
  return {
    trace,
    reveal: (node) => lit !== node.name && trace(node.name),
    spot: () => ({ name: lit }),
    detail: () => ({ mode, folded: [...strip.children].map((each) => each.matches(".folded")) }),
    restore({ name }, detail) {
      if (detail && detail.mode !== mode) {
        modes.press((mode = detail.mode));
        show();
      }
      name ? trace(name) : light(null);
      detail?.folded.forEach((isFolded, n) => strip.children[n]?.classList.toggle("folded", isFolded));
    },
  };
});

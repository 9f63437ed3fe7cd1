// Each kernel's ops, beside its assembly or its loops.

for (const kernel of data.kernels) {
  kernel.nodes = kernel.nodes.map((id) => nodes[id]);
  for (const node of kernel.nodes) (node.kernels ??= []).push(kernel);
}

/** Those that hold a node's code, which are its loop's if that is one kernel. */
const kernelsOf = (node) => [...enclosing(node)].find((each) => each.kernels)?.kernels ?? [];

function phaseTitle({ phase, nodes: [first] }) {
  if (!phase) return "";
  const [number, count] = phase;
  const job = first.stages ? (number ? ": joins the partial results" : ": makes partial results") : "";
  return `phase ${number + 1} of ${count}${job}`;
}

/** The ops that a node runs: a fusion's by stage, and a loop's by fusion. */
function opRows(node) {
  const rowOf = (op) => ({ text: `  ${op.text}`, node: op });
  const working = (scope) => scope.nodes.filter((each) => each.kind !== "input");
  if (!node.calls.length) return [rowOf(node)];
  if (!node.calls[0].fused) {
    const heading = (scope) => ({ kind: "title", text: `${node.name}: its ${scope.role}` });
    return node.calls.flatMap((scope) => [heading(scope), ...working(scope).flatMap(opRows)]);
  }
  const members = working(node.calls[0]);
  if (!node.stages) return members.map(rowOf);
  return node.stages.flatMap((kind, stage) => [
    { kind: "label", text: `${node.name}, stage ${stage + 1} of ${node.stages.length}: ${kind}` },
    ...members.filter((op) => op.stage === stage).map(rowOf),
  ]);
}

/** Innermost loops are marked: from a label to a jump back to it, with no such pair between. */
function assemblyRows(kernel) {
  const rows = plainRows(kernel.assembly);
  const labels = new Map();
  let lastLoop = -1;
  rows.forEach((row, n) => {
    const label = row.text.match(/^(\S+):/)?.[1];
    if (label) {
      labels.set(label, n);
      row.kind = "label";
    }
    const start = /^\s+(@\S+\s+)?(j\w+|b(\.\w+)?|bra(\.uni)?|[ct]bn?z)\s/.test(row.text)
      ? labels.get(row.text.match(/([^\s,;]+);?$/)?.[1])
      : undefined;
    if (start === undefined) return;
    if (start > lastLoop) for (const inside of rows.slice(start, n + 1)) inside.kind = `inner.${inside.kind ?? ""}`;
    lastLoop = n;
  });
  return rows;
}

views.set("Kernels", (element) => {
  const kernels = data.kernels.toSorted((a, b) => b.seconds - a.seconds);
  if (!kernels.length) {
    refill(element, h(".page", h(".card.empty", h("p", "The program has no kernels."))));
    return;
  }
  const symbols = new Map(kernels.map((kernel) => [kernel.name, kernel]));
  const [heading, text] = [
    h(".toolbar"),
    listing((word) => (symbols.has(word) ? show(symbols.get(word)) : text.light(word))),
  ];
  let [shown, form, members] = [null, 0, []];
  const ops = listing((word) => {
    ops.light(word);
    const found = members.find((row) => row.node?.name === word);
    if (found) select(found.node);
  });
  const items = new Map(
    kernels.map((kernel) => {
      const [first] = kernel.nodes;
      const users = first
        ? `${first.name}${kernel.nodes.length > 1 ? ` and ${kernel.nodes.length - 1} more` : ""}`
        : kernel.name;
      return [
        kernel,
        h(
          "button",
          { onclick: () => (show(kernel), selection.node && first && select(first)) },
          h(
            ".ends",
            h("span", swatch(first?.kind ?? "input"), users),
            kernel.seconds > 0 && h("span.note", asTime(kernel.seconds)),
          ),
          h(".note", first ? `${phaseTitle(kernel) || first.label} · ${first.shape}` : "a routine that kernels call"),
        ),
      ];
    }),
  );

  function show(kernel, wantedForm = form) {
    [shown, form] = [kernel, wantedForm];
    for (const [other, item] of items) item.classList.toggle("selected", other === kernel);
    items.get(kernel).scrollIntoView({ block: "nearest" });
    const forms = [assemblyRows(kernel), kernel.loops && plainRows(kernel.loops)];
    const firstLoop = Math.max(
      0,
      forms[0].findIndex((row) => row.kind?.startsWith("inner")),
    );
    const showForm = (number) => text.show(forms[number], (form = number) ? 0 : firstLoop);
    refill(
      heading,
      h("code", h("b", kernel.name)),
      phaseTitle(kernel),
      kernel.loops && choice([data.language, "loops"], showForm, form),
      kernel.nodes.slice(0, 3).map(nodeLink),
      h(
        "span.note",
        `${counted(forms[0].length, "line")}. Innermost loops are shaded. Click a register to light it, or a routine to open it.`,
      ),
    );
    showForm(kernel.loops ? form : 0);
    ops.hidden = !kernel.nodes.length;
    ops.show((members = kernel.nodes.length ? opRows(kernel.nodes[0]) : []));
  }

  refill(element, h(".split", h(".index", [...items.values()]), h(".code", heading, h(".panes", ops, text))));
  show(kernels[0]);
  return {
    reveal(node) {
      const own = kernelsOf(node);
      if (own.length && !own.includes(shown)) show(kernels.find((kernel) => own.includes(kernel)));
      ops.light(node.name, true);
    },
    spot: () => ({ kernel: shown.name }),
    detail: () => form,
    restore: ({ kernel }, detail) => show(symbols.get(kernel) ?? shown, detail ?? 0),
  };
});

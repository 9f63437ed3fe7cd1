// Each kernel's loops and assembly.

for (const kernel of data.kernels) {
  kernel.nodes = kernel.nodes.map((id) => nodes[id]);
  for (const node of kernel.nodes) (node.kernels ??= []).push(kernel);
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
          h(".note", first ? `${first.label} · ${first.shape}` : "a routine that kernels call"),
        ),
      ];
    }),
  );

  function show(kernel) {
    for (const [other, item] of items) item.classList.toggle("selected", other === kernel);
    items.get(kernel).scrollIntoView({ block: "nearest" });
    const forms = [assemblyRows(kernel), kernel.loops && plainRows(kernel.loops)];
    const firstLoop = Math.max(
      0,
      forms[0].findIndex((row) => row.kind?.startsWith("inner")),
    );
    refill(
      heading,
      h("code", h("b", kernel.name)),
      kernel.loops && choice([data.language, "loops"], (number) => text.show(forms[number])),
      kernel.nodes.slice(0, 3).map(nodeLink),
      h(
        "span.note",
        `${counted(forms[0].length, "line")}. Innermost loops are shaded. Click a register to light it, or a routine to open it.`,
      ),
    );
    text.show(forms[0], firstLoop);
  }

  refill(element, h(".split", h(".index", [...items.values()]), h(".code", heading, text)));
  show(kernels[0]);
  return {
    reveal: (node) => outer(node).kernels && show(kernels.find((kernel) => kernel.nodes.includes(outer(node)))),
  };
});

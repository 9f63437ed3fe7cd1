// Scratch memory over the schedule: how much is live, where it lies, and who holds it.

function groupedByLine(holdings) {
  const lines = new Map();
  for (const { node, buffer } of holdings) {
    const line = lines.get(node?.source) ?? { source: node?.source, first: node, count: 0, bytes: 0 };
    lines.set(line.source, Object.assign(line, { count: line.count + 1, bytes: line.bytes + buffer.size }));
  }
  return [...lines.values()].sort((a, b) => b.bytes - a.bytes);
}

views.set("Memory", (element) => {
  const { steps, buffers, totals, peak } = data.memory;
  for (const step of steps) step.node = nodes[step.node];
  const most = steps[peak]?.live ?? 0;
  const tiles = h(
    ".tiles",
    tile(
      "Scratch",
      asBytes(totals.temp),
      most ? `of which ${asBytes(most)} is live at the peak` : "for values between thunks",
    ),
    data.localBytes > 0 && tile("Within kernels", asBytes(data.localBytes), "the threads' own scratch, together"),
    tile("Arguments", asBytes(totals.parameter), "held by the caller"),
    tile("Results", asBytes(totals.result), "new for each call, unless donated"),
    tile("Constants", asBytes(totals.constant + totals.state), "held by the executable"),
  );
  if (!most) {
    refill(element, h(".page", tiles, h(".card.empty", h("p", "No value passes through scratch memory."))));
    return;
  }

  // A buffer holds one value after another where they are made in place.
  const holdings = buffers.flatMap((buffer) =>
    buffer.values.map(([writer, shape], n) => {
      const [from, to] = [n ? writer : buffer.first, buffer.values[n + 1]?.[0] ?? buffer.last + 1];
      return { buffer, from, to, shape, step: steps[writer], node: steps[writer].node };
    }),
  );
  const holders = h("div");
  const shared = {
    end: steps.length,
    whole: true,
    formatX: asCount,
    pick: (x) => showStep(Math.min(steps.length - 1, Math.floor(x))),
  };
  const scale = (top) => [0, 0.5, 1].map((part) => [1 - part, asBytes(part * top)]);
  const curve = chart({
    ...shared,
    height: 110,
    solid: true,
    labels: scale(most),
    boxes: steps.map((step, n) => ({
      x0: n,
      x1: n + 1,
      y0: 1 - step.live / most,
      y1: 1,
      kind: step.live === most ? "wait" : "accent",
      tip: () => `step ${n}: ${step.name}\n${asBytes(step.live)} live`,
    })),
  });
  const map = chart({
    ...shared,
    height: 220,
    labels: scale(totals.temp),
    boxes: holdings.map(({ buffer, from, to, shape, step, node }) => ({
      x0: from,
      x1: to,
      y0: 1 - (buffer.offset + buffer.size) / totals.temp,
      y1: 1 - buffer.offset / totals.temp,
      kind: node?.kind ?? "move",
      label: step.name,
      node,
      tip: () => `${step.name}: ${shape}\n${asBytes(buffer.size)}, from step ${from} to ${to - 1}`,
    })),
  });

  function showStep(now) {
    const held = holdings
      .filter(({ from, to }) => from <= now && now < to)
      .sort((a, b) => b.buffer.size - a.buffer.size);
    const { live, name } = steps[now];
    for (const each of [curve, map]) each.mark(now + 0.5);
    const size = (bytes) => [
      ["Size", (row) => asBytes(bytes(row)), "number"],
      ["", (row) => bar(bytes(row) / live, row.node?.kind), "barred"],
    ];
    const byValue = () =>
      table(
        held,
        [
          ["Written by", ({ step, node }) => [swatch(node?.kind ?? "move"), h("code", clipped(step.name, 40))]],
          ["Shape", ({ shape }) => h("code", shape)],
          ["Line", ({ node }) => node?.source && sourceText(node.source), "wide"],
          ["Needed until", ({ to, buffer }) => h("code", clipped(steps[Math.min(to, buffer.last)].name, 40))],
          ...size((row) => row.buffer.size),
        ],
        ({ node }) => node,
        8,
      );
    const byLine = () =>
      table(
        groupedByLine(held),
        [
          ["Line", ({ source }) => sourceText(source), "wide"],
          ["Buffers", ({ count }) => asCount(count), "number"],
          ...size((row) => row.bytes),
        ],
        ({ first }) => first,
        8,
      );
    const forms =
      held.length > 8 && held.some(({ node }) => node?.source)
        ? { "By line": byLine, "By value": byValue }
        : { "By value": byValue, "By line": byLine };
    const list = h("div", Object.values(forms)[0]());
    refill(
      holders,
      section(
        now === peak ? "Who holds the peak" : `Who holds memory at step ${asCount(now)}`,
        [
          `${asBytes(live)} in ${counted(held.length, "buffer")}, while ${name} runs. `,
          now !== peak && h("button.link", { onclick: () => showStep(peak) }, "Back to the peak"),
          choice(Object.keys(forms), (number) => refill(list, Object.values(forms)[number]())),
        ],
        list,
      ),
    );
  }

  refill(
    element,
    h(
      ".page",
      tiles,
      section(
        "Live at each step",
        `A step is a thunk; a loop's body appears once. Click one to see who holds memory there. ${CHART_HINT}`,
        curve,
      ),
      holders,
      section(
        "Where each value lies",
        "Addresses run upwards.",
        map,
        legend(new Set(holdings.map(({ node }) => node?.kind ?? "move"))),
      ),
    ),
  );
  showStep(peak);
});

// Where the time of a call goes.

const asRate = (amount, seconds) => asCount(Number((amount / seconds / 1e9).toPrecision(3)));

if (data.profile) {
  const { thunks } = data.profile;
  data.profile.busy = sum(thunks, (row) => row.seconds);
  for (const row of thunks) {
    row.node = nodes[row.node];
    if (row.node && !row.isCopy) row.node.work = row;
  }
  // Callers come before the computations that they run, so this reaches inner loops first.
  for (const node of nodes.toReversed()) {
    const inside = node.calls.flatMap((scope) => (scope.fused ? [] : scope.nodes));
    if (inside.some((each) => each.work))
      node.work ??= { seconds: sum(inside, (each) => each.work?.seconds ?? 0), runs: 1 };
  }
  data.profile.slowest = largest(nodes, (node) => node.work?.seconds ?? 0);
}

views.set("Profile", (element) => {
  const { profile } = data;
  if (!profile) {
    refill(element, h(".page", h(".card.empty", h("h2", "The program was not run"), h("p", data.unmeasured))));
    return;
  }
  const rate = (amount, part) => (row) =>
    row[amount] > 0 && row.seconds > 0 && [asRate(row[amount], row.seconds), h("span.note.of", asPercent(row[part]))];
  const workColumns = (rows) => [
    ["Time", (row) => asTime(row.seconds), "number"],
    ["Share", (row) => asPercent(row.seconds / profile.busy || 0), "number"],
    ["", (row) => bar(row.seconds / rows[0].seconds, rows === thunks ? row.node?.kind : undefined), "barred"],
    ["GFLOP/s", rate("flops", "ofFlops"), "number"],
    ["GB/s", rate("bytes", "ofBytes"), "number"],
  ];
  const { total, lines, thunks, ops, lanes } = profile;
  for (const row of lines) row.node = nodes[row.node];
  refill(
    element,
    h(
      ".page",
      h(
        ".tiles",
        tile("One call", asTime(profile.seconds), `the mean of ${counted(profile.calls, "call")}`),
        tile(
          "Arithmetic",
          `${asRate(total.flops, profile.seconds)} GFLOP/s`,
          `the machine's ceiling is ${asRate(profile.ceilings.flops, 1)}, in f32`,
        ),
        tile(
          "Memory traffic",
          `${asRate(total.bytes, profile.seconds)} GB/s`,
          `main memory's ceiling is ${asRate(profile.ceilings.bytes, 1)}`,
        ),
        tile("Thunks", asCount(Math.round(profile.runs)), "run in one call"),
      ),
      section(
        "By source line",
        "A kernel's time is measured, and divided among its ops by their estimated costs. Grey figures are shares of the ceilings, which cached data can pass.",
        table(
          lines,
          [["Line", (row) => sourceText(data.sources[row.source]), "wide"], ...workColumns(lines)],
          (row) => row.node,
          8,
        ),
      ),
      lanes.length > 0 &&
        section(
          profile.isCut ? "The start of one call" : "One call",
          `Very short thunks are only timed now and then. ${CHART_HINT}`,
          timeline(lanes),
        ),
      section(
        "By kernel",
        "",
        table(
          thunks,
          [
            [
              "Instruction",
              (row) => [
                swatch(row.isCopy ? "move" : (row.node?.kind ?? "move")),
                h("code", row.name),
                h("span.note", row.node && `${row.node.label} · ${row.node.shape}`),
              ],
              "wide",
            ],
            ["Runs", (row) => asCount(Math.round(row.runs)), "number"],
            ...workColumns(thunks),
          ],
          (row) => row.node,
        ),
      ),
      section(
        "By op",
        "",
        table(ops, [["Op", (row) => h("code", row.name), "wide"], ...workColumns(ops)], undefined, 8),
      ),
    ),
  );
});

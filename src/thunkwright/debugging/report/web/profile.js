// Where the time of a call goes.

const asRate = (perSecond) => asCount(Number((perSecond / 1e9).toPrecision(3)));
const UNCOUNTED = "in loops or branches within a kernel, whose turns are not counted";
const shortPath = (names) => (names.length > 5 ? ["…", ...names.slice(-4)] : names);

if (data.profile) {
  const { thunks } = data.profile;
  data.profile.busy = sum(thunks, (row) => row.seconds);
  for (const row of thunks) {
    row.node = nodes[row.node];
    if (row.node && !row.isCopy) row.node.work = row;
  }
  for (const row of data.profile.estimates) nodes[row.node].work = { ...row, isEstimate: true };
  // Callers come before the computations that they run, so this reaches inner loops first.
  for (const node of nodes.toReversed()) {
    const inside = node.calls.flatMap((scope) => (scope.fused ? [] : scope.nodes));
    if (inside.some((each) => each.work))
      node.work ??= {
        seconds: sum(inside, (each) => each.work?.seconds ?? 0),
        isEstimate: inside.some((each) => each.work?.isEstimate) && !inside.some((each) => each.work?.runs),
      };
  }
  data.profile.slowest = largest(nodes, (node) => node.work?.seconds ?? 0);
}

views.set("Profile", (element) => {
  const { profile } = data;
  if (!profile) {
    refill(element, h(".page", h(".card.empty", h("h2", "The program was not run"), h("p", data.unmeasured))));
    return;
  }
  function rate(row, amount) {
    if (!row[amount]) return h("span.note.unknown", { title: `Most of this time is ${UNCOUNTED}` }, "not known");
    const [perSecond, ofCeiling] = row[amount];
    return perSecond > 0 && [asRate(perSecond), h("span.note.of", asPercent(ofCeiling))];
  }
  function rateTile(title, amount, unit, ceiling) {
    const { seconds, uncounted, [amount]: figures } = profile.total;
    const share = `${asPercent(uncounted / seconds)} of the time`;
    if (!figures) return tile(title, "Not known", `${share} is ${UNCOUNTED}`);
    const apart = uncounted > 0.005 * seconds ? `; without ${share}, ${UNCOUNTED}` : "";
    return tile(title, `${asRate(figures[0])} ${unit}`, ceiling + apart);
  }
  const workColumns = (rows) => [
    ["Time", (row) => asTime(row.seconds), "number"],
    ["Share", (row) => asPercent(row.seconds / profile.busy || 0), "number"],
    ["", (row) => bar(row.seconds / rows[0].seconds, rows === thunks ? row.node?.kind : undefined), "barred"],
    ["GFLOP/s", (row) => rate(row, "flops"), "number"],
    ["GB/s", (row) => rate(row, "bytes"), "number"],
  ];
  const { lines, stacks, thunks, ops, lanes, ceilings } = profile;
  for (const row of lines) row.node = nodes[row.node];
  const path = ({ depth, names }) =>
    h("code", { style: { marginLeft: `${16 * depth}px` }, title: names.join(" › ") }, shortPath(names).join(" › "));
  const tree = (title, heading, rows) =>
    rows.length > 0 &&
    section(
      title,
      "A row includes those under it.",
      table(rows, [[heading, path, "wide"], ...workColumns(rows)], (row) => nodes[row.node], 5),
    );
  refill(
    element,
    h(
      ".page",
      h(
        ".tiles",
        tile("One call", asTime(profile.seconds), `the mean of ${counted(profile.calls, "call")}`),
        rateTile("Arithmetic", "flops", "GFLOP/s", `the machine's ceiling is ${asRate(ceilings.flops)}, in f32`),
        rateTile("Memory traffic", "bytes", "GB/s", `main memory's ceiling is ${asRate(ceilings.bytes)}`),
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
                h("span.note", row.node && !row.isCopy && `${row.node.shape} · ${row.ops}`),
              ],
              "wide",
            ],
            ["Runs", (row) => asCount(Math.round(row.runs)), "number"],
            ...workColumns(thunks),
          ],
          (row) => row.node,
        ),
      ),
      tree("By call stack", "Function", stacks),
      tree("By named scope", "Scope", profile.scopes),
      section(
        "By op",
        "",
        table(ops, [["Op", (row) => h("code", row.name), "wide"], ...workColumns(ops)], undefined, 8),
      ),
    ),
  );
});

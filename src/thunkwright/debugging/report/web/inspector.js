// The side panel: all that is known of the selected node, and why it was not fused with its neighbours.

function inspector() {
  const panel = h("aside", { hidden: "" });
  const facts = (rows) =>
    h(
      "dl",
      rows.filter((row) => row?.[1]).map(([title, value]) => [h("dt", title), h("dd", value)]),
    );

  function neighbours(title, edges, end) {
    const sorted = edges.toSorted((a, b) => !!b.why - !!a.why);
    const list = h("ul");
    const item = (edge) =>
      h(
        "li",
        h(".ends", nodeLink(edge[end]), h("span.note", clipped(edge.shape, 60))),
        edge.why && h(".why", h("b", "Not fused. "), edge.why.join(" ")),
      );
    const all = h(
      "button.more",
      { onclick: () => (refill(list, sorted.map(item)), all.remove()) },
      `All ${asCount(edges.length)}`,
    );
    return edges.length > 0 && [h("h3", title), refill(list, sorted.slice(0, 20).map(item)), edges.length > 20 && all];
  }

  function speeds({ seconds, runs = 1, flops, bytes, uncounted, isEstimate }) {
    function rate(figures, unit) {
      if (!figures) return uncounted > 0 && "not known, since the turns are not counted";
      return figures[0] > 0 && `${asRate(figures[0])} ${unit}, ${asPercent(figures[1])} of the ceiling`;
    }
    const time = [
      asTime(seconds),
      asPercent(seconds / data.profile.busy),
      runs !== 1 && `in ${counted(Math.round(runs), "run")}`,
      isEstimate && "its estimated part of the loop's kernel",
    ];
    return [
      ["Time", time.filter(Boolean).join(", ")],
      ["Arithmetic", rate(flops, "GFLOP/s")],
      ["Memory", rate(bytes, "GB/s")],
    ];
  }

  selection.watchers.push((node) => {
    panel.hidden = !node;
    if (!node) return;
    const { caller } = node.scope;
    const places = ["Graph", "Passes", kernelsOf(node).length > 0 && "Kernels"].filter(Boolean);
    refill(
      panel,
      h(
        "h2",
        swatch(node.kind),
        h("span", node.name),
        h("button.close", { onclick: () => select(null), "aria-label": "Close" }, "×"),
      ),
      h(
        ".choice",
        places.map((view) => h("button", { onclick: () => select(node, view) }, view)),
      ),
      node.source && h(".source", sourceText(node.source)),
      facts([
        ["Shape", clipped(node.shape, 300)],
        ["Made by", node.origin],
        ...(node.work ? speeds(node.work) : []),
        ...(node.plan ?? []),
        ["Stage", stageTitle(node)],
        caller && [node.scope.fused ? "Fused in" : "Run by", nodeLink(caller)],
        ...node.calls
          .filter((scope) => !scope.fused)
          .map((scope) => ["Runs", [nodeLink(scope.nodes.at(-1)), ` in its ${scope.role}`]]),
      ]),
      neighbours("Reads", node.inputs, "from"),
      neighbours("Is read by", node.users, "to"),
      h("h3", "Instruction"),
      h("pre", node.text),
    );
    panel.scrollTop = 0;
  });
  return panel;
}

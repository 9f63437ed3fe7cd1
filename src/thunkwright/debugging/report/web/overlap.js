// How much of the communication the schedule hides behind compute, by the scheduler's own model.

views.set("Overlap", (element) => {
  const parts = data.overlap.map(({ name, role, before, after, collectives }) => {
    const end = Math.max(after.seconds, before?.seconds ?? 0);
    const was = (key) => (before ? `${asTime(before[key])} before scheduling` : "latency_hiding is off");
    const flight = sum(collectives, (row) => row.flight);
    const hidden = (row) => (row.flight ? row.hidden / row.flight : 1);
    return [
      data.overlap.length > 1 && h("h1", name, " ", h("span.note", role)),
      h(
        ".tiles",
        tile("Predicted time", asTime(after.seconds), was("seconds")),
        tile("Spent waiting", asTime(after.exposed), was("exposed")),
        collectives.length > 0 && tile("In flight", asTime(flight), `in ${counted(collectives.length, "transfer")}`),
      ),
      section(
        "As scheduled",
        `Times come from the scheduler's model, or from latency_profile. ${CHART_HINT}`,
        timeline(after.lanes, end),
      ),
      before && section("Before scheduling", "", timeline(before.lanes, end)[0]),
      collectives.length > 0 &&
        section(
          "Transfers",
          "The longest wait first. Hidden is the part of a flight during which the device computes.",
          table(
            collectives,
            [
              ["Instruction", (row) => [swatch("communication"), h("code", nodes[row.node].name)]],
              ["Line", (row) => nodes[row.node].source && sourceText(nodes[row.node].source), "wide"],
              ["Size", (row) => asBytes(row.bytes), "number"],
              ["In flight", (row) => asTime(row.flight), "number"],
              ["Waited for", (row) => asTime(row.waited), "number"],
              ["Hidden", (row) => asPercent(hidden(row)), "number"],
              ["", (row) => bar(hidden(row), "control"), "barred"],
            ],
            (row) => nodes[row.node],
          ),
        ),
    ];
  });
  refill(element, h(".page", parts));
});

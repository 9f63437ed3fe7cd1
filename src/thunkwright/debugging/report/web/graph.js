// The graph of one computation. A fusion opens in place. Of a large graph, only the part round one node is drawn.

const [MOST_DRAWN, MOST_NEAR, BUSIEST] = [200, 80, 12];
const [PADDING, LETTER] = [14, 6.7];

/** The nodes nearest to `centre`, in the scope's order. What many read, such as a mask, does not make them near. */
function neighbourhood(scope, centre) {
  if (scope.nodes.length <= MOST_DRAWN) return scope.nodes;
  const near = new Set([centre]);
  for (const node of near) {
    const edges = [node.inputs, node.users].filter((side) => node === centre || side.length <= BUSIEST);
    for (const edge of edges.flatMap((side) => side.slice(0, MOST_NEAR / 2))) {
      if (near.size < MOST_NEAR) near.add(edge.from === node ? edge.to : edge.from);
    }
  }
  // A node with few neighbours gets the company of those that run at about the same time.
  const place = scope.nodes.indexOf(centre);
  if (near.size < BUSIEST)
    scope.nodes.slice(Math.max(0, place - BUSIEST), place + BUSIEST).forEach((node) => near.add(node));
  return scope.nodes.filter((node) => near.has(node));
}

function subgraph(members, opened, centre) {
  const boxes = new Map(members.map((node) => [node, boxOf(node, opened, centre)]));
  const wires = members.flatMap((node) =>
    node.inputs
      .filter((edge) => boxes.has(edge.from))
      .map((edge) => ({ edge, from: boxes.get(edge.from), to: boxes.get(node) })),
  );
  for (const wire of wires) {
    const inlet = wire.to.inner?.boxes.get(nodes[wire.edge.parameter]);
    if (inlet) wire.port = inlet.x - wire.to.inner.w / 2;
  }
  for (const [node, box] of boxes) {
    box.unseen = [...node.inputs, ...node.users].filter((edge) => !boxes.has(edge.from) || !boxes.has(edge.to)).length;
  }
  return { boxes, wires, ...layOut([...boxes.values()], wires) };
}

function boxOf(node, opened, centre) {
  const isSmall = node.scope.fused || node.kind === "input";
  const isTimed = node.work && data.profile.busy;
  const share = isTimed ? `${node.work.isEstimate ? "≈" : ""}${asPercent(node.work.seconds / data.profile.busy)}` : "";
  const stage = stageTitle(node) ? ` · stage ${node.stage + 1}` : "";
  const title = clipped(node.scope.fused && node.kind !== "input" ? node.label : node.name, 28);
  const detail = clipped(isSmall ? node.shape + stage : `${node.label} · ${node.shape}`, 40);
  const line = isSmall || !node.source ? "" : clipped(node.source.code || node.source.place, 36);
  const titleWidth = LETTER * (title.length + share.length) + (node.calls.length ? 28 : 0) + (share ? 8 : 0);
  const [w, head] = [22 + Math.max(titleWidth, 5.9 * detail.length, 6.1 * line.length), isSmall ? 34 : line ? 56 : 42];
  const box = { node, title, detail, line, share, isSmall, w, h: head, head };
  if (opened.has(node)) {
    const [body] = node.calls;
    box.inner = subgraph(neighbourhood(body, centre.scope === body ? centre : body.nodes.at(-1)), opened, centre);
    Object.assign(box, { w: Math.max(w, box.inner.w + 2 * PADDING), h: head + box.inner.h + 2 * PADDING });
  }
  return box;
}

views.set("Graph", (element) => {
  const opened = new Set();
  const slowest = (scope) => scope.nodes.reduce((a, b) => ((b.work?.seconds ?? 0) > (a.work?.seconds ?? 0) ? b : a));
  let [scope, zoom, drawn, drag] = [scopes[0], 1, null, null];
  let centre = slowest(scope);
  const shapes = new Map(); // the element of each node and edge that is drawn
  const runnable = scopes.filter((each) => !each.fused);
  const picker = h(
    "select",
    { "aria-label": "Computation", onchange: () => enter(runnable[picker.selectedIndex]) },
    runnable.map((each) => h("option", `${clipped(each.name, 40)} (${each.role})`)),
  );
  const status = h("span.note");
  const picture = svg("svg");
  const pane = h(".graph", { tabindex: 0, onpointerdown, onpointermove, onwheel }, picture);

  function drawBox(box) {
    const { node, w, h: height, head, inner, isSmall } = box;
    const toggle = (event) => (event.stopPropagation(), open(node));
    const isFusion = node.calls[0]?.fused;
    const shape = svg(
      `g.node.${node.kind}.${inner ? "opened" : ""}`,
      {
        transform: `translate(${box.x - w / 2},${box.y - height / 2})`,
        onclick: (event) => (event.stopPropagation(), pick(node)),
        ondblclick: toggle,
      },
      svg("title", [node.name, node.shape, node.source?.code].filter(Boolean).join("\n")),
      svg("rect.frame", { width: w, height, rx: 7 }),
      box.share &&
        svg("rect.heat", {
          x: 5,
          y: head - 5,
          width: ((w - 10) * node.work.seconds) / data.profile.slowest,
          height: 3,
          rx: 1.5,
        }),
      svg("text.title", { x: 11, y: isSmall ? 14 : 17 }, box.title),
      svg("text.detail", { x: 11, y: isSmall ? 27 : 32 }, box.detail),
      svg("text.line", { x: 11, y: 46 }, box.line),
      box.share && svg("text.share", { x: w - (node.calls.length ? 28 : 9), y: 17 }, box.share),
      node.calls.length > 0 &&
        svg(
          "g.toggle",
          { transform: `translate(${w - 15},13)`, onclick: toggle, ondblclick: (event) => event.stopPropagation() },
          svg("circle", { r: 8 }),
          svg("text", { y: 4 }, isFusion ? (inner ? "−" : "+") : "›"),
        ),
      box.unseen > 0 && svg("text.unseen", { x: w, y: height + 11 }, `${box.unseen} more`),
      inner && drawGraph(inner, (w - inner.w) / 2, head + PADDING),
    );
    shapes.set(node, shape);
    return shape;
  }

  function drawWire({ edge, path }) {
    const tip = [`${edge.shape} from ${edge.from.name} to ${edge.to.name}`, ...(edge.why ?? [])].join("\n");
    const width = edge.to.scope.fused ? 1.2 : Math.min(3.5, 1 + Math.max(0, Math.log2(edge.bytes / 4096 + 1) / 5));
    const shape = svg(
      "g.wire",
      { onclick: (event) => (event.stopPropagation(), pick(edge.to)) },
      svg("title", tip),
      svg("path.reach", { d: path }),
      svg("path", { d: path, "stroke-width": width }),
    );
    shapes.set(edge, shape);
    return shape;
  }

  function drawGraph(graph, x, y) {
    return svg(
      "g",
      { transform: `translate(${x},${y})` },
      graph.wires.map(drawWire),
      [...graph.boxes.values()].map(drawBox),
    );
  }

  /** Draw again, and keep `anchor` where it is on the screen. */
  function draw(anchor) {
    const before = shapes.get(anchor)?.getBoundingClientRect();
    shapes.clear();
    drawn = subgraph(neighbourhood(scope, outer(centre)), opened, centre);
    refill(picture, drawGraph(drawn, 0, 0));
    picker.selectedIndex = runnable.indexOf(scope);
    status.textContent =
      drawn.boxes.size < scope.nodes.length
        ? `The ${drawn.boxes.size} of ${asCount(scope.nodes.length)} nodes nearest to ${clipped(centre.name, 40)}. Click one at the rim to move on.`
        : `${counted(scope.nodes.length, "node")}. Click one to see why fusion stopped.`;
    resize();
    mark();
    const after = shapes.get(anchor)?.getBoundingClientRect();
    if (before && after)
      pane.scrollBy(after.left + after.width / 2 - before.left - before.width / 2, after.top - before.top);
  }

  function resize() {
    filled(picture, [], [{ viewBox: `0 0 ${drawn.w} ${drawn.h}`, width: drawn.w * zoom, height: drawn.h * zoom }]);
  }

  function zoomTo(
    wanted,
    x = pane.getBoundingClientRect().x + pane.clientWidth / 2,
    y = pane.getBoundingClientRect().y + pane.clientHeight / 2,
  ) {
    const [before, old] = [picture.getBoundingClientRect(), zoom];
    zoom = Math.min(2.5, Math.max(0.04, wanted));
    resize();
    const after = picture.getBoundingClientRect();
    pane.scrollBy(after.x + ((x - before.x) * zoom) / old - x, after.y + ((y - before.y) * zoom) / old - y);
  }

  function fit() {
    zoomTo(Math.min(1, (pane.clientWidth - 40) / drawn.w, (pane.clientHeight - 40) / drawn.h));
    picture.scrollIntoView({ block: "center", inline: "center" });
  }

  function mark() {
    for (const shape of picture.querySelectorAll(".selected")) shape.classList.remove("selected");
    const { node } = selection;
    for (const thing of node ? [node, ...node.inputs, ...node.users] : []) shapes.get(thing)?.classList.add("selected");
  }

  function pick(node) {
    if (drag?.moved) return;
    select(node);
    const box = drawn.boxes.get(node) ?? drawn.boxes.get(outer(node))?.inner?.boxes.get(node);
    if (box?.unseen) {
      centre = node;
      draw(node);
    }
  }

  function open(node) {
    if (!node.calls.length) return;
    if (!node.calls[0].fused) return enter(node.calls.at(-1));
    if (!opened.delete(node)) opened.add(node);
    select(node);
    draw(node);
  }

  function enter(wanted, node = slowest(wanted)) {
    [scope, centre] = [wanted, node];
    if (node.scope.fused) opened.add(outer(node));
    draw();
    if (drawn.h * zoom < pane.clientHeight && drawn.w * zoom < pane.clientWidth)
      picture.scrollIntoView({ block: "center", inline: "center" });
    else shapes.get(node).scrollIntoView({ block: "center", inline: "center" });
  }

  function openAll(wanted) {
    for (const node of scope.nodes)
      if (node.calls[0]?.fused) wanted && drawn.boxes.has(node) ? opened.add(node) : opened.delete(node);
    draw(outer(selection.node ?? centre));
  }

  function onpointerdown(event) {
    drag = {
      x: event.clientX,
      y: event.clientY,
      moved: false,
      onScrollbar: event.target === pane && event.offsetX >= pane.clientWidth,
    };
  }

  function onpointermove(event) {
    if (!drag || event.buttons !== 1 || drag.onScrollbar) return;
    const [across, down] = [drag.x - event.clientX, drag.y - event.clientY];
    if (!drag.moved && Math.hypot(across, down) < 4) return;
    drag = { x: event.clientX, y: event.clientY, moved: true };
    pane.scrollBy(across, down);
  }

  function onwheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoomTo(zoom * Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 150), event.clientX, event.clientY);
  }

  const button = (title, onclick, label = title) => h("button", { onclick, "aria-label": label }, title);
  refill(
    element,
    h(
      ".toolbar",
      picker,
      h(
        ".choice",
        button("Open all", () => openAll(true)),
        button("Close all", () => openAll(false)),
      ),
      h(
        ".choice",
        button("−", () => zoomTo(zoom / 1.3), "Zoom out"),
        button("Fit", fit),
        button("+", () => zoomTo(zoom * 1.3), "Zoom in"),
      ),
      status,
    ),
    pane,
    h(".footer", legend(new Set(nodes.map((node) => node.kind)))),
  );
  selection.watchers.push(mark);
  enter(scope);
  return {
    reveal(node) {
      zoom = Math.max(zoom, 1);
      enter(outer(node).scope, node);
    },
    spot: () => ({ in: scope.name }),
    detail: () => ({ zoom, centre: centre.id, opened: [...opened].map((node) => node.id) }),
    restore(spot, detail) {
      const wanted = runnable.find((each) => each.name === spot.in) ?? scope;
      const within = (node) => (node && outer(node).scope === wanted ? node : undefined);
      if (!detail) return enter(wanted, within(selection.node));
      zoom = detail.zoom;
      opened.clear();
      for (const id of detail.opened) opened.add(nodes[id]);
      enter(wanted, within(nodes[detail.centre]));
    },
  };
});

// Draws an acyclic graph in layers, from the top down.

const [LAYER_GAP, BOX_GAP, WIRE_GAP] = [30, 16, 9];

/**
 * `boxes` are {w, h}, with inputs before their users, and `wires` are {from, to}.
 * Gives each box its centre (x, y) and each wire its `path`, and returns the size of the whole.
 */
function layOut(boxes, wires) {
  const layers = layered(boxes, wires);
  const isLong = (a, b) => (a.isBend && b.isBend ? 8 : 1); // long wires are the ones to keep straight
  for (let round = 0; round < 40; round++) {
    const [untangling, down] = [round < 12, round % 2 === 0];
    for (const layer of down ? layers : layers.toReversed()) {
      for (const item of layer) {
        const near = untangling ? (down ? item.above : item.below) : [...item.above, ...item.below];
        item.pull = sum(near, (other) => isLong(item, other)) || 0.01;
        item.goal = near.length ? sum(near, (other) => other.x * isLong(item, other)) / item.pull : (item.x ?? 0);
      }
      if (untangling) layer.sort((a, b) => a.goal - b.goal);
      spread(layer);
    }
  }
  const items = layers.flat();
  const left = items.reduce((least, item) => Math.min(least, item.x - item.w / 2), Infinity);
  let top = 0;
  for (const layer of layers) {
    const height = largest(layer, (item) => item.h);
    for (const item of layer) Object.assign(item, { x: item.x - left, y: top + height / 2, top, bottom: top + height });
    const widest = largest(layer, (item) => largest(item.below, (other) => Math.abs(other.x - left - item.x)));
    top += height + LAYER_GAP + Math.min(40, widest / 16);
  }
  route(boxes, wires);
  return { w: largest(items, (item) => item.x + item.w / 2), h: largest(items, (item) => item.bottom) };
}

/** A wire that skips layers gets a bend in each. The wires from one box share their bends. */
function layered(boxes, wires) {
  for (const box of boxes) Object.assign(box, { ins: [], outs: [], above: [], below: [], trunk: [box] });
  for (const wire of wires) {
    wire.from.outs.push(wire);
    wire.to.ins.push(wire);
  }
  for (const box of boxes) box.rank = largest(box.ins, (wire) => wire.from.rank + 1);
  for (const box of boxes.toReversed()) {
    const sinks = box.outs.length && box.outs.length >= box.ins.length;
    if (sinks) box.rank = box.outs.reduce((least, wire) => Math.min(least, wire.to.rank), Infinity) - 1;
  }
  const layers = [];
  const enter = (item) => (layers[item.rank] ??= []).push(item);
  const join = (upper, lower) => (upper.below.push(lower), lower.above.push(upper));
  boxes.forEach(enter);
  for (const wire of wires) {
    const { trunk, rank } = wire.from;
    while (rank + trunk.length < wire.to.rank) {
      const bend = { isBend: true, w: 0, h: 0, rank: rank + trunk.length, above: [], below: [] };
      join(trunk.at(-1), bend);
      trunk.push(bend);
      enter(bend);
    }
    wire.bends = trunk.slice(1, wire.to.rank - rank);
    join(wire.bends.at(-1) ?? wire.from, wire.to);
  }
  return layers.filter(Boolean);
}

/** As near to their goals as they can be without touching: items that collide move as one, to their mean goal. */
function spread(layer) {
  const runs = [];
  layer.forEach((item, n) => {
    const last = layer[n - 1];
    item.offset = last ? last.offset + (last.w + item.w) / 2 + (last.isBend && item.isBend ? WIRE_GAP : BOX_GAP) : 0;
    let run = { first: n, pull: item.pull, at: item.goal - item.offset };
    while (runs.length && runs.at(-1).at > run.at) {
      const before = runs.pop();
      const pull = before.pull + run.pull;
      run = { first: before.first, pull, at: (before.at * before.pull + run.at * run.pull) / pull };
    }
    runs.push(run);
  });
  runs.forEach((run, n) =>
    layer.slice(run.first, runs[n + 1]?.first).forEach((item) => (item.x = run.at + item.offset)),
  );
}

/** A wire with a `port` ends that far from the middle of its box. The others share the box's top edge. */
function route(boxes, wires) {
  const lastX = (wire) => (wire.bends.at(-1) ?? wire.from).x;
  for (const box of boxes) {
    const pitch = Math.min(22, (0.8 * box.w) / box.ins.length);
    box.ins
      .sort((a, b) => lastX(a) - lastX(b))
      .forEach((wire, n) => (wire.port ??= (n - (box.ins.length - 1) / 2) * pitch));
  }
  for (const wire of wires) {
    const { from, to } = wire;
    let [x, y] = [from.x, from.bottom];
    wire.path = `M${x},${from.y + from.h / 2}V${y}`;
    for (const next of [...wire.bends, { x: to.x + wire.port, top: to.top, bottom: to.y - to.h / 2 }]) {
      const middle = (y + next.top) / 2;
      wire.path += `C${x},${middle} ${next.x},${middle} ${next.x},${next.top}V${next.bottom}`;
      [x, y] = [next.x, next.bottom];
    }
  }
}

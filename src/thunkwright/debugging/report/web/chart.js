// Boxes on a canvas, which stays quick with many thousands of them. Timelines and the memory map are made of this.

const CHART_HINT = "Drag to zoom, and double-click to zoom out.";
const LANE_HEIGHT = 24;

/**
 * Each box is {x0, x1, y0, y1, kind, label, node, tip()}, with y from 0 at the top to 1.
 * `labels` are [y, text]. `pick(x, box)` hears of clicks. The element's `mark(x)` draws a cursor.
 */
function chart({ boxes, end, height, labels, formatX, pick, solid, whole }) {
  const [LEFT, TOP, BOTTOM, RIGHT] = [112, 8, 22, 10];
  const canvas = h("canvas", { style: { height: `${TOP + height + BOTTOM}px` } });
  const tip = h(".tip", { hidden: "" });
  let [low, high, cursor, drag] = [0, end || 1, null, null];
  let width = 0;
  const toPixel = (x) => LEFT + ((x - low) / (high - low)) * width;
  const toValue = (pixel) => low + (Math.min(Math.max(pixel - LEFT, 0), width) / width) * (high - low);

  function draw() {
    if (!canvas.clientWidth) return;
    width = canvas.clientWidth - LEFT - RIGHT;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const colours = {};
    const colour = (name) => (colours[name] ??= style.getPropertyValue(`--${name}`));
    const fill = (name, ...box) => ((pen.fillStyle = colour(name)), pen.fillRect(...box));
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: `11px ${style.fontFamily}`, textBaseline: "middle", textAlign: "center" });

    const power = 10 ** Math.floor(Math.log10((high - low) / 8));
    const step = Math.max(whole ? 1 : 0, [1, 2, 5, 10].find((n) => n * power * 8 >= high - low) * power);
    for (let n = Math.ceil(low / step); n * step <= high; n++) {
      fill("line", Math.round(toPixel(n * step)), TOP, 1, height + 4);
      pen.fillStyle = colour("dim");
      pen.fillText(formatX(n * step), Math.min(toPixel(n * step), LEFT + width - 10), TOP + height + 13);
    }
    pen.textAlign = "right";
    for (const [y, text] of labels) pen.fillText(clipped(text, 19), LEFT - 8, TOP + y * height);

    pen.textAlign = "left";
    const selected = selection.node && outer(selection.node);
    for (const box of boxes) {
      if (box.x1 < low || box.x0 > high) continue;
      const [x, y] = [Math.max(LEFT, toPixel(box.x0)), TOP + box.y0 * height];
      const [w, tall] = [Math.min(LEFT + width, toPixel(box.x1)) - x, (box.y1 - box.y0) * height];
      const [across, down] = solid
        ? [w + 0.6, tall]
        : [w > 3 ? w - 1 : Math.max(w, 0.5), tall > 3 ? tall - 1 : Math.max(tall, 0.5)];
      fill(box.node && box.node === selected ? "text" : box.kind, x, y, across, down);
      if (box.label && w > 36 && tall > 12) {
        pen.fillStyle = colour("card");
        pen.fillText(clipped(box.label, Math.floor((w - 8) / 6.4)), x + 4, y + tall / 2);
      }
    }
    if (cursor !== null && low <= cursor && cursor <= high) fill("text", toPixel(cursor) - 1, TOP - 4, 2, height + 8);
    pen.globalAlpha = 0.25;
    if (drag) fill("accent", drag.from, TOP, drag.to - drag.from, height);
  }

  function boxAt({ offsetX, offsetY }) {
    const y = (offsetY - TOP) / height;
    const near = (slack) => {
      const [from, to] = [toValue(offsetX - slack), toValue(offsetX + slack)];
      return boxes.findLast((box) => box.x0 <= to && from <= box.x1 && (solid || (box.y0 <= y && y <= box.y1)));
    };
    return offsetX < LEFT ? null : (near(0) ?? near(2));
  }

  function hover(event) {
    if (drag) {
      drag.to = event.offsetX;
      draw();
    }
    const box = !drag && boxAt(event);
    tip.hidden = !box;
    if (!box) return;
    tip.textContent = box.tip();
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${event.clientY + 16}px`;
  }

  function release(event) {
    if (!drag) return;
    const [from, to] = [toValue(drag.from), toValue(event.offsetX)].sort((a, b) => a - b);
    if (Math.abs(event.offsetX - drag.from) < 5) {
      const box = boxAt(event);
      if (box?.node) select(box.node);
      pick?.(to, box);
    } else if (to - from > end * 1e-9) [low, high] = [from, to];
    drag = null;
    draw();
  }

  filled(
    canvas,
    [],
    [
      {
        onpointerdown: (event) => (
          canvas.setPointerCapture(event.pointerId),
          (drag = { from: event.offsetX, to: event.offsetX })
        ),
        onpointermove: hover,
        onpointerup: release,
        onpointerleave: () => (tip.hidden = true),
        ondblclick: () => (([low, high] = [0, end || 1]), draw()),
      },
    ],
  );
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  selection.watchers.push(draw);
  return Object.assign(h(".card.chart", canvas, tip), { mark: (x) => ((cursor = x), draw()) });
}

/** Each lane is {name, spans}, and each span is [start, end, node number, label, kind], in seconds. */
function timeline(lanes, end = largest(lanes, (lane) => largest(lane.spans, (span) => span[1]))) {
  const boxes = lanes.flatMap((lane, row) =>
    lane.spans.map(([x0, x1, id, label, kind]) => {
      const node = nodes[id];
      const tip = () => [`${label}: ${asTime(x1 - x0)}`, node?.shape, node?.source?.code].filter(Boolean).join("\n");
      return {
        x0,
        x1,
        y0: row / lanes.length,
        y1: (row + 0.94) / lanes.length,
        kind: kind ?? node?.kind ?? "move",
        label,
        node,
        tip,
      };
    }),
  );
  const labels = lanes.map((lane, row) => [(row + 0.47) / lanes.length, lane.name]);
  const height = LANE_HEIGHT * lanes.length;
  return [
    chart({ boxes, end, height, labels, formatX: (x) => (x ? asTime(x) : "0") }),
    legend(new Set(boxes.map((box) => box.kind))),
  ];
}

// A core's memories over one pass through the kernel: addresses run down, and calls run across.

const LEAST_BUFFER_HEIGHT = 20;
const OPEN_BUFFERS = 12;
const MAP_LEFT = 50;
const CHARACTER_WIDTH = 6.05;

/** Heights follow sizes, except that every buffer gets room for its name. Gives the y of each boundary. */
function addressAxis(buffers, top, height) {
  const edges = [...new Set(buffers.flatMap((b) => [b.address, b.address + b.bytes]))].sort((a, b) => a - b);
  const y = new Map([[edges[0], top]]);
  edges.slice(1).forEach((edge, index) => {
    const scaled = y.get(edges[index]) + ((edge - edges[index]) / edges.at(-1)) * height;
    const ending = buffers.filter((buffer) => buffer.address + buffer.bytes === edge);
    y.set(edge, Math.max(scaled, ...ending.map((buffer) => y.get(buffer.address) + LEAST_BUFFER_HEIGHT)));
  });
  return y;
}

/** Inside the buffer if the text fits there, else beside it, else cut short where there is most room. */
function bufferLabel(buffer, boxes, width) {
  const own = boxes.get(buffer);
  const { left, right, top } = own;
  const level = [...boxes.values()].filter((box) => box.top < top + 12 && box.bottom > top + 2);
  const before = Math.max(MAP_LEFT, ...level.filter((box) => box.right <= left + 1).map((box) => box.labelled));
  const after = Math.min(width, ...level.filter((box) => box.left >= right - 1).map((box) => box.left));
  const places = [[left, right], [right, after], [before, left], [left, after]];
  const room = ([from, to]) => Math.floor((to - from - 7) / CHARACTER_WIDTH);

  const name = buffer.name.replace(/_(ub|l1|l0[abc]|bt)$/, "");
  const size = buffer.slots > 1 ? `${buffer.slots}×${bytes(buffer.bytes / buffer.slots)}` : bytes(buffer.bytes);
  const most = Math.max(...places.map(room));
  const text = [`${name} ${size}`, name].find((each) => each.length <= most) ?? shortened(name, most);
  const [from, to] = places.find((place) => room(place) >= text.length) ?? places[0];
  if (to === left) return label("end.strong", left - 4, top + 11, text);
  own.labelled = Math.max(right, from + 7 + text.length * CHARACTER_WIDTH);
  return label("strong", from + 3, top + 11, text);
}

function drawBuffer(kernel, selection, buffer, { left, right, top, bottom }, x) {
  const { steps } = kernel.listing;
  const uses = [...buffer.writes, ...buffer.reads];
  const stored = buffer.reads.some((step) => hueOf(steps[step].pipe) === "store");
  const hue = stored ? "store" : hueOf(steps[buffer.writes[0] ?? uses[0]].pipe);
  const access = (classes) => (step) =>
    svg(`circle.${classes}.${hueOf(steps[step].pipe)}`, { cx: x(step + 0.5), cy: bottom - 3.5, r: 2 });
  const slot = (index) => {
    const y = top + ((index + 1) * (bottom - top)) / buffer.slots;
    return bottom - top > 14 * buffer.slots && rule("slot", left, y, right, y);
  };
  const slots = buffer.slots > 1 ? `${buffer.slots} slots of ${whole(buffer.bytes / buffer.slots)}` : whole(buffer.bytes);
  const pick = () => selection.set({ buffer: buffer.name, steps: uses });
  return svg(`g.buffer.pickable.${hue}.${selection.buffer === buffer.name ? "lit" : ""}`, {
    tip: `${buffer.name}\n${buffer.dtype}, ${slots} bytes at ${whole(buffer.address)}\n` +
      `written by ${counted(buffer.writes.length, "call")}, read by ${whole(buffer.reads.length)}`,
    tabindex: 0, role: "button", "aria-label": buffer.name,
    onclick: pick,
    onkeydown: (event) => event.key === "Enter" && pick(),
  },
  rect("life", left + 0.5, top + 0.5, Math.max(right - left - 1, 1), bottom - top - 1, { rx: 2 }),
  range(buffer.slots - 1).map(slot), buffer.reads.map(access("read")), buffer.writes.map(access("mark")));
}

function drawMemory(kernel, selection, memory, x, top, width) {
  const lifetimes = kernel.lifetimes[memory.unit].buffers;
  const buffers = memory.buffers.filter((buffer) => Object.hasOwn(lifetimes, buffer.name))
    .map((buffer) => ({ ...buffer, ...lifetimes[buffer.name] })).sort((a, b) => a.first - b.first);
  const y = addressAxis(buffers, top + 19, Math.min(buffers.length * 24, 170));
  const boxes = new Map(buffers.map((b) => [b, {
    left: x(b.first), right: x(b.last + 1), labelled: x(b.last + 1), top: y.get(b.address), bottom: y.get(b.address + b.bytes),
  }]));
  let lastTick = -Infinity;
  const addresses = [...new Set(buffers.map((buffer) => buffer.address))].sort((a, b) => a - b).map((address) => {
    if (y.get(address) < lastTick + 11) return null;
    lastTick = y.get(address);
    return [rule("rule", MAP_LEFT - 3, lastTick, width, lastTick), label("end", MAP_LEFT - 6, lastTick + 9, address)];
  });
  const share = memory.used_bytes / memory.capacity;
  return [
    Math.max(...y.values()) + 4,
    svg("text.strong", { x: 0, y: top + 13, "font-weight": 600 }, memory.memory),
    rect("track", MAP_LEFT, top + 7, 80, 5),
    rect("mark.scalar", MAP_LEFT, top + 7, Math.max(80 * share, 1), 5),
    label("", MAP_LEFT + 88, top + 13, `${bytes(memory.used_bytes)} of ${bytes(memory.capacity)}, ${percent(share)}`),
    addresses,
    buffers.map((buffer) => drawBuffer(kernel, selection, buffer, boxes.get(buffer), x)),
    svg("g.buffer", {}, buffers.map((buffer) => bufferLabel(buffer, boxes, width))),
  ];
}

function drawLoop(loop, x) {
  const [left, right, y] = [x(loop.first) + 1, x(loop.last + 1) - 1, 11 + 13 * loop.depth];
  return [
    svg("path.bracket", { d: `M${left},${y + 3} V${y} H${right} V${y + 3}` }),
    right - left > 5.5 * loop.name.length && label("middle", (left + right) / 2, y - 2, loop.name),
  ];
}

function drawSection(kernel, selection, unit, width) {
  const { first, last, loops } = kernel.lifetimes[unit];
  const x = linear(first, last + 1, MAP_LEFT, width);
  const numbers = range(last + 1 - first).map((index) => first + index);
  const top = 3 + 13 * Math.max(0, ...loops.map((loop) => loop.depth + 1));
  const calls = numbers.map((step) => {
    const { pipe, text, lines } = kernel.listing.steps[step];
    return rect(`mark.pickable.${hueOf(pipe)}`, x(step) + 0.5, top, Math.max(x(step + 1) - x(step) - 1, 0.5), 6, {
      tip: `${text}\nline ${lines[0] + 1}, on ${pipe}`,
      onclick: () => selection.set({ step }),
    });
  });
  let floor = top + 8;
  const maps = kernel.memories.filter((memory) => memory.unit === unit).map((memory) => {
    const [end, ...shapes] = drawMemory(kernel, selection, memory, x, floor, width);
    floor = end;
    return shapes;
  });
  const bands = numbers.filter(selection.has).map((step) => rect("band", x(step), top, x(step + 1) - x(step), floor - top));
  return [floor, bands, loops.map((loop) => drawLoop(loop, x)), label("end", MAP_LEFT - 6, top + 6, "calls"), calls, maps];
}

function bufferList(kernel, selection, unit) {
  const lifetimes = kernel.lifetimes[unit].buffers;
  const rows = kernel.memories.filter((memory) => memory.unit === unit).flatMap((memory) => memory.buffers.map((buffer) => {
    const { reads = [], writes = [] } = Object.hasOwn(lifetimes, buffer.name) ? lifetimes[buffer.name] : {};
    const pick = () => selection.set({ buffer: buffer.name, steps: [...writes, ...reads] });
    const numbers = [whole(buffer.address), buffer.slots, whole(buffer.bytes), percent(buffer.bytes / memory.capacity)];
    const row = html("tr.pickable", { tabindex: 0, onclick: pick, onkeydown: (event) => event.key === "Enter" && pick() },
      html("td", {}, html("code", {}, buffer.name)), html("td.word", {}, memory.memory), html("td.word", {}, buffer.dtype),
      numbers.map((number) => html("td.number", {}, number)));
    selection.watch(() => row.classList.toggle("lit", selection.buffer === buffer.name));
    return row;
  }));
  const head = html("tr", {}, ["buffer", "in", "type"].map((name) => html("th", {}, name)),
    ["address", "slots", "bytes", "share"].map((name) => html("th.number", {}, name)));
  return html("details.buffers", { open: rows.length <= OPEN_BUFFERS ? "" : null },
    html("summary", {}, `${counted(rows.length, "buffer")}, by address`),
    html("table", {}, html("thead", {}, head), html("tbody", {}, rows)));
}

function memoryPanels(kernel, selection) {
  return ["vector", "cube"].filter((unit) => unit in kernel.lifetimes).map((unit) => {
    const title = unit === "vector" ? "UB map" : "L1 and L0 map";
    const box = chart(title, (width) => drawSection(kernel, selection, unit, width));
    selection.watch(() => {
      const focused = box.contains(document.activeElement);
      box.redraw();
      if (focused) box.querySelector(".lit")?.focus();
    });
    const key = caption("● written, ○ read. Dashes part the slots of a double buffer. Small buffers are enlarged.");
    return panel(`memory.${unit}-memory`, title, "addresses down, lifetimes across in program order",
      [box, key, bufferList(kernel, selection, unit)]);
  });
}

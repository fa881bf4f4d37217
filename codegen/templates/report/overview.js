// The whole model: where its time goes, what did not fuse, and every kernel's figures.

const COLUMNS = [
  { name: "kernel", key: (kernel) => -DATA.kernels.indexOf(kernel), text: (kernel) => kernelLink(kernel.name) },
  { name: "unit", key: (kernel) => kernel.unit, text: (kernel) => legend(kernel.unit, kernel.unit) },
  { name: "tile", key: (kernel) => kernel.tile.reduce((a, b) => a * b, 1), text: (kernel) => shape(kernel.tile) },
  { name: "bound", key: (kernel) => kernel.bound },
  { name: "cores", key: (kernel) => kernel.cores, format: whole },
  { name: "UB", key: (kernel) => kernel.ub_bytes / DATA.ub_capacity, format: percent },
  { name: "footprint", key: (kernel) => kernel.footprint_bytes, format: bytes },
  { name: "moved", key: (kernel) => kernel.moved_bytes, format: bytes },
  { name: "modelled µs", key: (kernel) => kernel.estimated_us, format: rounded },
];

function kernelTable() {
  const body = html("tbody");
  const tag = (name, column) => (column.format ? `${name}.number` : name);
  const cell = (kernel, column) =>
    html(tag("td", column), {}, column.text?.(kernel) ?? (column.format ?? String)(column.key(kernel)));
  const heads = COLUMNS.map((column) =>
    html(tag("th", column), {}, html("button", { onclick: () => sortBy(column) }, column.name)));

  function sortBy(column) {
    const order = (a, b) => (column.key(a) < column.key(b)) - (column.key(a) > column.key(b));
    const rows = [...DATA.kernels].sort(order).map((kernel) => html("tr", {}, COLUMNS.map((c) => cell(kernel, c))));
    body.replaceChildren(...rows);
    heads.forEach((head, index) => (head.ariaSort = COLUMNS[index] === column ? "descending" : null));
  }

  sortBy(COLUMNS.at(-1));
  return html("table", {}, html("thead", {}, html("tr", {}, heads)), body);
}

function drawLaunches(width) {
  const [left, top, floor] = [34, 8, 118];
  const slowest = Math.max(...DATA.kernels.map((kernel) => kernel.estimated_us));
  const y = linear(0, slowest, floor, top);
  const pitch = Math.min((width - left) / DATA.kernels.length, 90);
  const thickness = pitch > 3 ? 0.8 * pitch : pitch;
  const every = Math.ceil(44 / pitch);
  const bar = (kernel, number) => {
    const [x, launched, end] = [left + number * pitch, y(kernel.launch_us), y(kernel.estimated_us)];
    return [
      svg(`g.pickable.${kernel.unit}`, { tip: kernelTip(kernel), onclick: () => (location.hash = kernel.name) },
        rect("mark.further", x, launched, thickness, floor - launched), rect("mark", x, end, thickness, launched - end)),
      number % every === 0 && x < width - 20 && label("middle", x + thickness / 2, floor + 13, kernelNumber(kernel.name)),
    ];
  };
  const level = (us) => [rule("rule", left, y(us), width, y(us)), label("end", left - 5, y(us) + 3, metric(us))];
  return [floor + 17, ticks(0, slowest, 4).map(level), DATA.kernels.map(bar)];
}

function launchesPanel() {
  const units = ["vector", "cube", "mix"].flatMap((unit) => {
    const times = DATA.kernels.filter((kernel) => kernel.unit === unit).map((kernel) => kernel.estimated_us);
    return times.length ? [legend(unit, `${times.length} ${unit}: ${micros(sum(times))}`)] : [];
  });
  const pale = "A bar's foot is its launch, which takes longer the more cores it starts.";
  return panel("launches", "Where the time goes", "modelled µs for each kernel, in launch order",
    [chart("Time of each kernel", drawLaunches), caption(units, pale)]);
}

function overview() {
  const { kernels } = DATA;
  const launching = kernels.length && `${percent(sum(kernels.map((kernel) => kernel.launch_us)) / DATA.estimated_us)} in launches`;
  return html("div", {},
    html("h2", {}, DATA.model),
    figures([
      ["Kernels", whole(kernels.length)],
      ["Modelled time", micros(DATA.estimated_us), launching || null],
      ["Footprint", bytes(DATA.footprint_bytes)],
      ["Moved", bytes(DATA.moved_bytes)],
      ["Weights", bytes(DATA.weight_bytes)],
      ["Workspace", bytes(DATA.workspace_bytes)],
      ["Target", DATA.part],
    ]),
    notes(DATA.notes),
    kernels.length > 0 && html("div.stack", {},
      launchesPanel(),
      html("div.columns", {}, rooflinePanel(), refusalsPanel(DATA.refusals)),
      panel("kernels", "Kernels", "sort by any column", kernelTable())));
}

// The whole model: where its time goes, what did not fuse, and every kernel's figures.

const REPEATED = KERNELS.length < DATA.kernels.length;
const ofFirst = (key) => ([first]) => key(first);

/** A row is one kernel, given as its launches. Its bytes are those of one launch, and its time that of all. */
const COLUMNS = [
  {
    name: "kernel",
    key: ofFirst((kernel) => -kernel.number),
    text: ofFirst((kernel) => [html(`span.swatch.${kernel.unit}`), kernelLink(kernel.name)]),
  },
  { name: "unit", minor: true, key: ofFirst((kernel) => kernel.unit) },
  {
    name: "tile",
    minor: true,
    key: ofFirst((kernel) => kernel.tile.reduce((a, b) => a * b, 1)),
    text: ofFirst((kernel) => shape(kernel.tile)),
  },
  {
    name: "bound",
    key: ofFirst(boundText),
    text: ofFirst((kernel) => html("span", { tip: `${kernel.work_bound}: ${limitText(kernel.work_bound)}` }, boundText(kernel))),
  },
  { name: "cores", minor: true, key: ofFirst((kernel) => kernel.cores), format: whole },
  { name: "UB", key: ofFirst((kernel) => kernel.ub_bytes / DATA.ub_capacity), format: (share) => (share ? percent(share) : "–") },
  { name: "footprint", minor: true, key: ofFirst((kernel) => kernel.footprint_bytes), format: bytes },
  { name: "moved", minor: true, key: ofFirst((kernel) => kernel.moved_bytes), format: bytes },
  ...(REPEATED ? [
    { name: "launches", key: (launches) => launches.length, format: whole, text: launchesButton },
    { name: "µs each", key: (launches) => totalUs(launches) / launches.length, format: rounded },
  ] : []),
  { name: REPEATED ? "µs in all" : "modelled µs", key: totalUs, format: rounded },
];

/** Opens the row below, which lists them. */
function launchesButton(launches) {
  if (launches.length === 1) return 1;
  const onclick = ({ target }) => {
    const list = target.closest("tr").nextSibling;
    target.ariaExpanded = list.hidden;
    list.hidden = !list.hidden;
  };
  return html("button.opener", { onclick, "aria-expanded": false }, whole(launches.length));
}

function kernelTable() {
  const tag = (name, column) => `${name}.${column.format ? "number" : ""}.${column.minor ? "minor" : ""}`;
  const cell = (launches, column) =>
    html(tag("td", column), {}, column.text?.(launches) ?? (column.format ?? String)(column.key(launches)));
  const bodies = new Map(KERNELS.map((launches) => [launches, html("tbody", {},
    html("tr", {}, COLUMNS.map((column) => cell(launches, column))),
    launches.length > 1 && html("tr", { hidden: "" }, html("td", { colspan: COLUMNS.length }, launchLinks(launches))))]));
  const heads = COLUMNS.map((column) =>
    html(tag("th", column), {}, html("button", { onclick: () => sortBy(column) }, column.name)));
  const table = html("table", {}, html("thead", {}, html("tr", {}, heads)));

  function sortBy(column) {
    const order = (a, b) => (column.key(a) < column.key(b)) - (column.key(a) > column.key(b));
    table.append(...[...KERNELS].sort(order).map((launches) => bodies.get(launches)));
    heads.forEach((head, index) => (head.ariaSort = COLUMNS[index] === column ? "descending" : null));
  }

  sortBy(COLUMNS.at(-1));
  return table;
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
  return panel("launches", "Where the time goes", "modelled µs for each launch, in order",
    [chart("Time of each kernel", drawLaunches), caption(units, pale)]);
}

function overview() {
  const { kernels } = DATA;
  const launching = kernels.length &&
    `${percent(sum(kernels.map((kernel) => kernel.launch_us)) / DATA.estimated_us)} launching`;
  return html("div", {},
    html("h2", {}, DATA.model),
    figures([
      ["Kernels", whole(KERNELS.length), REPEATED ? `in ${whole(kernels.length)} launches` : null],
      ["Modelled time", micros(DATA.estimated_us), launching || null],
      ["Footprint", bytes(DATA.footprint_bytes)],
      ["Moved", bytes(DATA.moved_bytes)],
      ["Weights", bytes(DATA.weight_bytes)],
      ["Workspace", bytes(DATA.workspace_bytes)],
      ["Target", DATA.part],
    ]),
    notes(DATA.notes),
    kernels.length > 0 && html("div.stack", {},
      html("div.columns", {}, variantsPanel(), interfacePanel()),
      launchesPanel(),
      panel("kernels", "Kernels", `${REPEATED ? "bytes are for one launch; " : ""}sort by any column`, kernelTable()),
      html("div.columns", {}, rooflinePanel(), refusalsPanel(DATA.refusals))));
}

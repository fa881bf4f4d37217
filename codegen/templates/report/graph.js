// The model as a graph: a row for each input, kernel and output. A box holds the ops of one fused group.

const kernelLink = (name, ...text) => html("a", { href: `#${name}` }, text.length ? text : name);
const kernelNumber = (name) => name.split("_")[0];

function groupText(ops) {
  const counts = new Map();
  for (const op of ops) counts.set(op, (counts.get(op) ?? 0) + 1);
  return [...counts].map(([op, count]) => (count > 1 ? `${op}×${count}` : op)).join(" · ");
}

/** Ops with calls of their own come first, so that a cut-off label is not all reshapes. */
function groupLabel({ ops, listing }) {
  const working = new Set(listing.steps.map((step) => ops[step.op]));
  const [own, rest] = [true, false].map((wanted) => groupText(ops.filter((op) => working.has(op) === wanted)));
  return own && rest ? [own, html("span.muted", {}, ` · ${rest}`)] : own || rest;
}

const kernelTip = (kernel) =>
  `${kernel.name}\n${groupText(kernel.ops)}\n${kernel.unit} kernel, ${micros(kernel.estimated_us)} modelled, ` +
  `bound by ${kernel.bound}`;

function tensorRow(role, tensor) {
  const row = html("div.row", { tip: `${role} ${tensor.name}\n${typeOf(tensor)}` },
    html("span.muted", {}, role), html("span.cut", {}, tensor.name), html("span.last", {}, typeOf(tensor)));
  row.words = tensor.name;
  return row;
}

function kernelRow(kernel, slowest) {
  const row = html(`a.row.${kernel.unit}`, { href: `#${kernel.name}`, tip: kernelTip(kernel), tabindex: -1 },
    html("span.muted", {}, kernelNumber(kernel.name)),
    html("span.group.cut", {}, groupLabel(kernel)),
    html("span.last.time", { style: `--share: ${(100 * kernel.estimated_us) / slowest}%` },
      rounded(kernel.estimated_us)));
  const origins = kernel.origins.flatMap((origin) => [origin.op, place(origin.where)]);
  row.words = [kernel.name, kernel.unit, ...origins, ...kernel.arguments.map((tensor) => tensor.name)].join("\n");
  return row;
}

function modelGraph() {
  const slowest = Math.max(...DATA.kernels.map((kernel) => kernel.estimated_us));
  const kernels = DATA.kernels.map((kernel) => kernelRow(kernel, slowest));
  const rows = [
    ...DATA.inputs.map((tensor) => tensorRow("in", tensor)),
    ...kernels,
    ...DATA.outputs.map((tensor) => tensorRow("out", tensor)),
  ];
  const hues = [...DATA.inputs.map(() => ""), ...DATA.kernels.map((kernel) => kernel.unit)];
  const element = railed(rows, DATA.edges.map((edge) => [edge.from, edge.to]), 27, hues);
  const matches = (number) => !kernels[number].classList.contains("missed");

  return {
    element,
    /** Only one row is a tab stop, so that Tab reaches the charts however many kernels there are. */
    choose(chosen) {
      kernels.forEach((row, number) => {
        row.ariaCurrent = number === chosen ? "page" : null;
        row.tabIndex = number === Math.max(chosen, 0) ? 0 : -1;
      });
      element.light(chosen < 0 ? -1 : DATA.inputs.length + chosen);
      kernels[chosen]?.scrollIntoView({ block: "nearest" });
      if (element.contains(document.activeElement)) kernels[chosen]?.focus();
    },
    filter(text) {
      for (const row of rows) row.classList.toggle("missed", !row.words.toLowerCase().includes(text.toLowerCase()));
      rows.find((row) => !row.classList.contains("missed"))?.scrollIntoView({ block: "nearest" });
    },
    /** The nearest kernel after or before this one that passes the filter. */
    neighbour(from, direction) {
      const found = range(kernels.length).filter((number) => (number - from) * direction > 0 && matches(number));
      return found.at(direction > 0 ? 0 : -1);
    },
  };
}

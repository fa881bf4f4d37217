// Draws a DAG as rows in execution order, with the edges on rails in the margin.
// Its width depends on how many results are live at once, not on how many rows there are.

const RAIL_GAP = 10;
const RAILS_WIDTH = 60;

/** Each row takes the first free rail, and holds it down to its last reader. */
function assignRails(count, edges) {
  const lastReader = range(count);
  for (const [from, to] of edges) lastReader[from] = Math.max(lastReader[from], to);
  const heldUntil = [];
  return range(count).map((row) => {
    const rail = [heldUntil.findIndex((end) => end <= row), heldUntil.length].find((index) => index >= 0);
    heldUntil[rail] = lastReader[row];
    return rail;
  });
}

/** `rows` are elements, and `edges` pairs of row numbers. `light(row)` picks out a row's own edges.
 * A row without a hue is a heading, and gets no dot. */
function railed(rows, edges, rowHeight, hues = rows.map(() => "tensor")) {
  const rails = assignRails(rows.length, edges);
  const widest = Math.max(0, ...rails);
  const gap = Math.min(RAIL_GAP, RAILS_WIDTH / (widest || 1));
  const x = (row) => 14 + rails[row] * gap;
  const y = (row) => (row + 0.5) * rowHeight;
  const paths = edges.map(([from, to]) => {
    const turn = `Q${x(from)},${y(to)} ${x(to)},${y(to)}`;
    return svg("path", { d: `M${x(from)},${y(from)} V${y(to) - 0.7 * rowHeight} ${turn}` });
  });
  const lines = svg("g", {}, paths);
  const dots = rows.map((_, row) => hues[row] && svg(`circle.${hues[row]}`, { cx: x(row), cy: y(row), r: 3 }));
  const width = 25 + widest * gap;
  const drawing = svg("svg", { width, height: rows.length * rowHeight, "aria-hidden": true }, lines, dots);
  const element = html("div.railed", { style: `--row: ${rowHeight}px; --rails: ${width}px` }, rows, drawing);
  element.light = (row) => {
    edges.forEach((edge, index) => {
      if (paths[index].classList.toggle("lit", edge.includes(row))) lines.append(paths[index]);
    });
  };
  return element;
}

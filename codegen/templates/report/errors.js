// Where a tensor's wrong elements lie: over the tensor, and among the cores and tiles that wrote them.

const LISTED_TILES = 16;
const stretch = (first, last) => (first === last ? whole(first) : `${whole(first)} to ${whole(last)}`);

/** The cells that hold errors, each with the rows and columns that it covers. */
function wrongCells({ errors }, rows, columns) {
  return errors.cells.flatMap((line, down) => line.flatMap((count, across) => {
    const [top, left] = [down * errors.rows_per_cell, across * errors.columns_per_cell];
    const bottom = Math.min(top + errors.rows_per_cell, rows);
    const right = Math.min(left + errors.columns_per_cell, columns);
    return count ? [{ count, top, left, bottom, right, size: (bottom - top) * (right - left) }] : [];
  }));
}

function errorMapPanel(mismatch) {
  const columns = mismatch.shape.at(-1) ?? 1;
  const rows = mismatch.shape.slice(0, -1).reduce((a, b) => a * b, 1);
  const cells = wrongCells(mismatch, rows, columns);
  const firstRow = mismatch.index.slice(0, -1).reduce((row, index, axis) => row * mismatch.shape[axis] + index, 0);
  const densest = Math.max(...cells.map((cell) => cell.count / cell.size));
  const map = chart("Errors over the tensor", (width) => {
    const [left, top] = [14 + 6.5 * String(rows).length, 18];
    const height = Math.min(28 * mismatch.errors.cells.length, 360);
    const [x, y] = [linear(0, columns, left, width - 14), linear(0, rows, top, top + height)];
    const indices = (count, most) => ticks(0, count - 1, most).filter(Number.isInteger);
    const draw = (cell) => rect("wrong", x(cell.left), y(cell.top),
      Math.max(x(cell.right) - x(cell.left), 2), Math.max(y(cell.bottom) - y(cell.top), 2), {
        "fill-opacity": 0.35 + (0.65 * cell.count) / cell.size / densest,
        "shape-rendering": "crispEdges",
        tip: `${whole(cell.count)} of ${whole(cell.size)} wrong\n` +
          `rows ${stretch(cell.top, cell.bottom - 1)}, columns ${stretch(cell.left, cell.right - 1)}`,
      });
    return [
      top + height + 8,
      rect("track", left, top, width - 14 - left, height),
      indices(columns, 7).map((column) => label("middle", x(column + 0.5), top - 6, column)),
      indices(rows, 6).map((row) => label("end", left - 6, y(row + 0.5) + 3, row)),
      cells.map(draw),
      svg("circle.first", { cx: x((mismatch.index.at(-1) ?? 0) + 0.5), cy: y(firstRow + 0.5), r: 6 }),
    ];
  });
  const within = (start, end) =>
    stretch(Math.min(...cells.map((cell) => cell[start])), Math.max(...cells.map((cell) => cell[end])) - 1);
  const key = caption(
    `All lie within rows ${within("top", "bottom")} and columns ${within("left", "right")}. The ring marks the first.`);
  const subtitle = `${shape(mismatch.shape)} as ${counted(rows, "row")} of ${whole(columns)}`;
  return panel("error-map", "Over the tensor", subtitle, [map, key]);
}

/** A writer reads "core 3, tile 51". The host backend gives a source line in place of the tile. */
function writersPanel({ wrong, errors }) {
  if (!errors.sampled) return null;
  const natural = ([a], [b]) => a.localeCompare(b, "en", { numeric: true });
  const cores = new Map();
  for (const [writer, count] of Object.entries(errors.tiles).sort(natural)) {
    const [core, ...rest] = writer.split(", ");
    cores.set(core, [...(cores.get(core) ?? []), { tile: rest.join(", "), count }]);
  }
  const total = (tiles) => sum(tiles.map((tile) => tile.count));
  const most = Math.max(...[...cores.values()].map(total));
  const badge = ({ tile, count }) => tile && html("span.badge.failed", { tip: `${whole(count)} wrong` }, tile);
  const row = ([core, tiles]) => html("tr", {},
    html("td", {}, core),
    html("td", {}, html("div.bar", { style: `width: ${(100 * total(tiles)) / most}%` })),
    html("td.number", {}, whole(total(tiles))),
    html("td", {}, tiles.slice(0, LISTED_TILES).map(badge),
      tiles.length > LISTED_TILES && `and ${tiles.length - LISTED_TILES} more`));
  const sample = errors.sampled < wrong ? `an even sample of ${whole(errors.sampled)} errors` : "the errors";
  const table = html("div.scroll", { tabindex: 0 }, html("table", {}, [...cores].map(row)));
  return panel("writers", "Across the tiles", `${counted(cores.size, "core")} wrote ${sample}`, table);
}

// A kernel's ops and its AscendC, each of which picks out its part of the other.

const TOKENS = new RegExp(
  [
    /(\/\/.*)/,
    /(#include|\b(?:auto|const|constexpr|else|extern|for|if|inline|namespace|return|template|using|void|__\w+__)\b)/,
    /("[^"]*"|\b\d[\w.]*)/,
    /(\b[A-Z]\w*(?=(?:<[^()]*>)?\())/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);
const SYNC = /^\s*(SetFlag|WaitFlag|PipeBarrier)</;
const TOKEN_CLASSES = ["comment", "keyword", "literal", "call"];

function highlighted(line) {
  const parts = [];
  let end = 0;
  for (const match of line.matchAll(TOKENS)) {
    const kind = TOKEN_CLASSES[match.slice(1).findIndex(Boolean)];
    parts.push(line.slice(end, match.index), html(`span.${kind}`, {}, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, line.slice(end)];
}

function opsPanel(kernel, selection) {
  const counts = kernel.origins.map((_, op) => kernel.listing.steps.filter((step) => step.op === op).length);
  const rows = kernel.origins.map((origin, op) =>
    html("button.row", {
      tip: `${origin.op}\n${origin.where}` + (counts[op] ? "" : "\nIt is done by the copies or by a neighbour's calls."),
      onclick: () => selection.set(selection.op === op ? {} : { op }),
    },
    html("strong", {}, origin.op),
    html("span.muted.cut", {}, place(origin.where)),
    html("span.last", {}, counts[op] ? counted(counts[op], "call") : "no call of its own")));
  const graph = railed(rows, kernel.op_edges, 21);
  const scroller = html("div.scroll", {}, graph);
  selection.watch(() => {
    rows.forEach((row, op) => (row.ariaPressed = op === selection.op));
    graph.light(selection.op);
    reveal(scroller, rows[selection.op]);
  });
  return panel("ops", "Ops", `${counted(rows.length, "op")} of the model in this kernel`, scroller);
}

/** Scrolls this box alone. Its lower end may lie below the window. */
function reveal(scroller, first, last = first) {
  if (!first) return;
  const [box, { top }, { bottom }] = [scroller, first, last].map((element) => element.getBoundingClientRect());
  if (top < box.top || bottom > Math.min(box.bottom, innerHeight - 40)) scroller.scrollTop += top - box.top - 36;
}

function sourcePanel(kernel, selection) {
  const { lines, line_ops: lineOps, steps } = kernel.listing;
  const stepAt = [];
  steps.forEach(({ lines: [first, end] }, step) => range(end - first).forEach((n) => (stepAt[first + n] = step)));
  const elements = lines.map((line, number) => {
    const [step, op] = [stepAt[number], lineOps[number]];
    const classes = step === undefined ? (op < 0 ? "" : "linked") : `linked.step.${hueOf(steps[step].pipe)}`;
    const pick = () => getSelection().isCollapsed && selection.set(step === undefined ? { op } : { step });
    const [, indent, code] = /^( *)(.*)$/s.exec(line);
    const sync = SYNC.test(line) ? "sync" : "";
    return html(`div.line.${classes}.${sync}`, { style: `--indent: ${indent.length}`, onclick: classes ? pick : null },
      html("span.indent", {}, indent), highlighted(code));
  });
  const scroller = html("div.scroll", { tabindex: 0 }, html("pre.listing", {}, elements));
  selection.watch(() => {
    const byOp = selection.step === undefined && selection.op !== undefined;
    const lit = elements.filter((element, number) =>
      element.classList.toggle("lit", byOp ? lineOps[number] === selection.op : selection.has(stepAt[number])));
    if (!lit.some((element) => element.matches(":hover"))) reveal(scroller, lit[0], lit.at(-1));
  });
  // The charts repeat the header, so the listing opens at the work.
  const start = elements[steps.find((step) => step.op !== null)?.lines[0] ?? steps[0]?.lines[0]];
  requestAnimationFrame(() => (scroller.scrollTop = (start?.offsetTop ?? 0) - 132));
  const key = ["load", "compute", "store"].map((hue) => legend(hue, hue));
  return panel("source", "Source", kernel.source, scroller, html("span.caption", {}, key));
}

// A kernel's ops and its AscendC, each of which picks out its part of the other.

function opsPanel(kernel, selection) {
  const { lines, steps } = kernel.listing;
  const served = steps.flatMap((step) =>
    (step.function.length ? step.function.filter(([line]) => lines[line].endsWith(";")).map(([, op]) => op) : [step.op]));
  const owners = ownersOf(kernel);
  const counts = owners.map((owner) => served.filter((each) => each === owner).length);
  const sharers = owners.map((owner) => owners.filter((each) => each === owner).length);
  const callsText = (op) => counted(counts[op], "call") + (sharers[op] > 1 ? ` for the ${sharers[op]} on this line` : "");
  const rows = kernel.origins.map((origin, op) =>
    html("button.row", {
      tip: `${origin.op}\n${origin.where}` + (counts[op] ? "" : "\nIt is done by the copies or by a neighbour's calls."),
      onclick: () => selection.set(selection.op === op ? {} : { op }),
    },
    html("strong", {}, origin.op),
    html("span.muted.cut", {}, place(origin.where)),
    html("span.last", {}, counts[op] ? callsText(op) : "no call of its own")));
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
  const { lines, comments, steps } = kernel.listing;
  const stepAt = [];
  steps.forEach(({ lines: [first, end] }, step) => range(end - first).forEach((n) => (stepAt[first + n] = step)));
  /** For each line of a vector function: the step that calls it, and the line's own op. */
  const inner = new Map(steps.flatMap((each, step) => each.function.map(([line, op]) => [line, { step, op }])));
  const elements = lines.map((line, number) => {
    const [step, op] = [stepAt[number] ?? inner.get(number)?.step, comments[number] ?? inner.get(number)?.op ?? undefined];
    const classes = step === undefined ? (op === undefined ? "" : "linked") : `linked.step.${hueOf(steps[step].pipe)}`;
    const pick = () => getSelection().isCollapsed && selection.set(op === undefined ? { step } : { op });
    return sourceLine(line, classes, { onclick: classes ? pick : null });
  });
  const scroller = html("div.scroll", { tabindex: 0 }, html("pre.listing", {}, elements));

  function showSelection() {
    const announces = (number) => selection.step === undefined && number in comments && comments[number] === selection.owner;
    const within = ({ step, op } = {}) =>
      selection.has(step) && (selection.step !== undefined || [op, undefined].includes(selection.owner));
    const lit = elements.filter((element, number) =>
      element.classList.toggle("lit", announces(number) || selection.has(stepAt[number]) || within(inner.get(number))));
    if (!lit.length || lit.some((element) => element.matches(":hover"))) return;
    // An op's first load may lie far above its work.
    const first = elements.find((_, number) => announces(number)) ?? elements[steps[selection.step]?.lines[0]] ?? lit[0];
    reveal(scroller, first, lit.at(-1));
    // In a narrow window the source lies below the charts.
    const { top, bottom } = first.getBoundingClientRect();
    if (top < view.getBoundingClientRect().top || bottom > innerHeight) first.scrollIntoView({ block: "center" });
  }

  selection.watch(showSelection);
  // The charts repeat the header, so the listing opens at the work. They get their heights in the second frame.
  const start = elements[Object.keys(comments)[0] ?? steps[0]?.lines[0]];
  requestAnimationFrame(() => {
    if (selection.isEmpty) scroller.scrollTop = (start?.offsetTop ?? 0) - 132;
    requestAnimationFrame(() => requestAnimationFrame(showSelection));
  });
  const key = ["load", "compute", "store"].map((hue) => legend(hue, hue));
  return panel("source", "Source", kernel.source, scroller, html("span.caption", {}, key));
}

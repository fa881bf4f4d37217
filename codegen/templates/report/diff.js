// The results of a diff, with the failures first.

/** NaN and the infinities arrive as text. */
const value = (number, digits = 9) => (typeof number === "number" ? `${Number(number.toPrecision(digits))}` : number);

function mismatchView(mismatch) {
  const size = mismatch.shape.reduce((a, b) => a * b, 1);
  return [
    figures([
      ["Tensor", mismatch.tensor],
      ["Wrong", whole(mismatch.wrong), `of ${whole(size)}, ${percent(mismatch.wrong / size)}`],
      ["First at", shape(mismatch.index), mismatch.writer],
      ["Value", value(mismatch.actual)],
      ["Expected", value(mismatch.expected)],
      ["Op", mismatch.op, place(mismatch.source)],
    ]),
    html("div.maps", {}, errorMapPanel(mismatch), writersPanel(mismatch)),
  ];
}

function codePanel({ path, lines, marked }, { mismatch }) {
  const elements = lines.map((line, number) => sourceLine(line, marked.includes(number + 1) ? "lit" : ""));
  const scroller = html("div.scroll", { tabindex: 0 }, html("pre.listing", {}, elements));
  requestAnimationFrame(() => (scroller.scrollTop = (elements[marked[0] - 1]?.offsetTop ?? 0) - 260));
  const which = marked.length > 1 ? `One of the lines ${marked.join(", ")}` : `Line ${marked[0]}`;
  const meaning = mismatch
    ? `${which} is the last writer of the wrong element. It stored the value; the fault may lie in any step before it.`
    : "The lines that the message names are marked.";
  return panel("source", "Source", path, [marked.length > 0 && html("p.writer", {}, meaning), scroller]);
}

function kernelChecks(kernels) {
  const check = ({ name, ops, passed }) =>
    html(`span.badge.${passed ? "passed" : "failed"}`, { tip: ops.join(", ") }, `${passed ? "✓" : "✗"} ${name}`);
  const subtitle = "in launch order, up to the first that fails";
  return panel("kernels", "Kernels", subtitle, html("div.checks", {}, kernels.map(check)));
}

function outputChecks(outputs) {
  const head = html("tr", {}, html("th", {}, "output"), html("th"),
    ["compared", "error", "allowed there", "largest value"].map((name) => html("th.number", {}, name)));
  const row = ({ name, passed, error, tolerance, largest, compared, elements }) => html("tr", {},
    html("td", {}, name),
    html("td", {}, statusBadge(passed ? "passed" : "failed")),
    html("td.number", {}, `${whole(compared)} of ${whole(elements)}`),
    [error, tolerance, largest].map((number) => html("td.number", {}, value(number, 3))));
  const subtitle = "each element has its own tolerance; errors are shares of the largest value";
  return panel("outputs", "Outputs", subtitle, html("table", {}, head, outputs.map(row)));
}

const statusBadge = (status) => html(`span.badge.${status}`, {}, status);

function resultView(result, open) {
  return html(`details.panel.result.${result.status}`, { open: open ? "" : null },
    html("summary", {},
      statusBadge(result.status), " ", html("h2", {}, result.model), html("span.muted", {}, ` ${result.case}`)),
    html("div.stack", {},
      result.repeat && html("p.repeat", {}, html("span.muted", {}, "Repeat with "), html("code", {}, result.repeat)),
      html("pre.message", {}, result.message),
      notes(result.notes),
      result.failure?.mismatch && mismatchView(result.failure.mismatch),
      result.code && codePanel(result.code, result.failure),
      result.kernels.length > 0 && kernelChecks(result.kernels),
      result.outputs.length > 0 && outputChecks(result.outputs)));
}

const passes = DATA.results.filter((result) => result.status === "passed");
const failures = DATA.results.filter((result) => result.status !== "passed");
document.getElementById("view").append(html("div.stack.results", {},
  html("h2", {}, `${whole(passes.length)} of ${counted(DATA.results.length, "check")} passed`),
  failures.map((result) => resultView(result, true)),
  passes.map((result) => resultView(result, DATA.results.length === 1))));

// The edges that did not fuse, grouped by the compiler's reason.

const OPEN_REFUSALS = 12;

function refusalEnd(end) {
  return html("span.side", { tip: end.where },
    end.kernel && [kernelLink(end.kernel, kernelNumber(end.kernel)), " "],
    end.op, " ", html("span.muted", {}, shortened(place(end.where), 26)));
}

/** Reasons that differ only in their numbers share a heading, and each edge then gives its own. */
function reasonGroup(pattern, edges, open) {
  const alike = edges.every((edge) => edge.reason === edges[0].reason);
  const item = ({ producer, consumer, reason }) =>
    html("li", {}, refusalEnd(producer), " → ", refusalEnd(consumer), !alike && html("div.muted", {}, reason));
  return html("details.reason", { open: open ? "" : null },
    html("summary", {}, alike ? edges[0].reason : pattern, html("span.muted", {}, ` (${edges.length})`)),
    html("ul", {}, edges.map(item)));
}

function refusalsPanel(refusals) {
  const groups = new Map();
  for (const refusal of refusals) {
    const pattern = refusal.reason.replace(/\b\d+([.,]\d+)*\b/g, "…");
    groups.set(pattern, [...(groups.get(pattern) ?? []), refusal]);
  }
  const group = ([pattern, edges]) => reasonGroup(pattern, edges, refusals.length <= OPEN_REFUSALS);
  const commonest = [...groups].sort((a, b) => b[1].length - a[1].length);
  const subtitle = refusals.length ? `${counted(refusals.length, "edge")}, and why` : "no edge was refused";
  return panel("refusals", "Not fused", subtitle, commonest.map(group));
}

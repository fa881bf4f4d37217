// Finds ops by type or node name, and launches by their own name, their unit or their tensors.

/** Each match is a launch's number, with the op if one matched. Every word must occur, in any order. */
function findMatches(text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return null;
  const holds = (...names) => words.every((word) => names.some((name) => name.toLowerCase().includes(word)));
  const isExactly = (name) => name.toLowerCase() === words.join(" ");
  const ops = DATA.kernels.flatMap(({ number, origins }) => origins.flatMap(({ op: type, where }, op) =>
    (holds(type, place(where)) ? [{ number, op, exact: isExactly(place(where)) }] : [])));
  const launches = DATA.kernels.flatMap(({ name, number, unit, arguments: tensors }) => {
    const names = [name, kernelNumber(name), `k${number}`, unit, ...tensors.map((tensor) => tensor.name)];
    return names.some((each) => holds(each)) ? [{ number, exact: names.some(isExactly) }] : [];
  });
  // Kernels and tensors are named after their ops, and would count each of them again.
  if (ops.some((match) => match.exact)) return ops;
  return ops.length ? [...launches.filter((match) => match.exact), ...ops] : launches;
}

/** `open(number, op)` shows a match. */
function searchBox(input, count, graph, open) {
  let [matches, at] = [null, -1];

  function tell() {
    const all = matches && counted(matches.length, "match", "matches");
    count.value = !matches ? "" : !matches.length ? "No match" : at < 0 ? all : `${at + 1} of ${all}`;
  }

  function search() {
    [matches, at] = [findMatches(input.value), -1];
    graph.highlight(matches && new Set(matches.map((match) => match.number)));
    tell();
  }

  /** A name that matches in full comes before those that only contain it. */
  function step(direction) {
    if (!matches?.length) return;
    const best = Math.max(matches.findIndex((match) => match.exact), 0);
    at = at < 0 ? best : (at + direction + matches.length) % matches.length;
    tell();
    open(matches[at].number, matches[at].op);
  }

  input.addEventListener("input", search);
  input.addEventListener("keydown", ({ key, shiftKey }) => {
    if (key === "Enter") step(shiftKey ? -1 : 1);
    if (key === "Escape") {
      input.value = "";
      search();
    }
    if (key === "Escape" || (key === "Enter" && matches?.length)) input.blur();
  });
  return { step, allows: (number) => !matches || matches.some((match) => match.number === number) };
}

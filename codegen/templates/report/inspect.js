// Starts the report. The address's fragment names the launch on show, so links and Back work.

const [view, filter, matchCount, unfold] = ["view", "filter", "matches", "unfold"].map((id) => document.getElementById(id));
const graph = modelGraph();
const search = searchBox(filter, matchCount, graph, openLaunch);
/** It is drawn once and kept, with its sort, its open rows and its place. */
const home = { element: overview(), scrollTop: 0 };
let shown = {};

/** `#k3`, `#k03` and `#3` are the same launch, as is its full name. `#k3_v0` is that of another variant. */
function viewOf(fragment) {
  if (["", "overview", overviewOf(VARIANT)].includes(fragment)) return home;
  const launch = DATA.kernels[Number(/^k?(\d+)(_\w*)?$/i.exec(fragment)?.[1])];
  const variant = DATA.variants.length > 1 ? /_v(\d+)$/.exec(fragment)?.[1] : undefined;
  return launch && Number(variant ?? VARIANT) === VARIANT ? kernelView(launch) : { element: unknownKernel(fragment) };
}

function unknownKernel(fragment) {
  const ends = [...new Set([DATA.kernels[0], DATA.kernels.at(-1)])].filter(Boolean)
    .map(({ name }, index) => [index ? " to " : "", kernelLink(name, kernelNumber(name))]);
  return html("div", { role: "alert" },
    html("h2", {}, `There is no kernel ${fragment}`),
    html("p", {}, "This model has ", ends.length ? ends : "none", ". The ", kernelLink(overviewOf(VARIANT), "overview"), " lists them all."));
}

function route() {
  if (variantOf(location.hash) !== VARIANT) return location.reload();
  if (shown.fragment === location.hash.slice(1)) return;
  shown.scrollTop = view.scrollTop;
  for (const key of Object.keys(shown.keys ?? {})) delete KEYS[key];
  shown = viewOf(location.hash.slice(1));
  shown.fragment = location.hash.slice(1);
  Object.assign(KEYS, shown.keys);
  view.replaceChildren(shown.element);
  view.scrollTop = shown.scrollTop ?? 0;
  showTip(null);
  graph.choose(shown.number ?? -1);
  document.getElementById("overview-link").ariaCurrent = shown === home ? "page" : null;
}

function openLaunch(number, op) {
  location.hash = DATA.kernels[number].name;
  route();
  if (op !== undefined) shown.selection.set({ op });
}

function go(direction) {
  const ahead = range(DATA.kernels.length).filter((n) => (n - (shown.number ?? -1)) * direction > 0 && search.allows(n));
  if (ahead.length) openLaunch(ahead.at(direction > 0 ? 0 : -1));
}

function switchFolding() {
  const whole = unfold.ariaPressed !== "true";
  unfold.ariaPressed = whole;
  graph.fold(!whole);
}

Object.assign(KEYS, {
  j: () => go(1),
  k: () => go(-1),
  n: () => search.step(1),
  N: () => search.step(-1),
  w: switchFolding,
  o: () => (location.hash = overviewOf(VARIANT)),
  "/": () => filter.select(),
});
graph.element.addEventListener("keydown", (event) => {
  const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!direction) return;
  event.preventDefault();
  go(direction);
});
unfold.hidden = !DATA.repeats.length;
unfold.addEventListener("click", switchFolding);
document.getElementById("overview-link").hash = overviewOf(VARIANT);
document.querySelector("h1").after(variantPicker());
addEventListener("hashchange", route);
document.getElementById("graph").append(graph.element);
route();

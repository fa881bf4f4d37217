// Starts the report. The address's fragment names the kernel on show, so links and Back work.

const graph = modelGraph();
const [view, filter] = ["view", "filter"].map((id) => document.getElementById(id));
let current = -1;
let viewKeys = {};

function route() {
  const name = location.hash.slice(1);
  current = DATA.kernels.findIndex((kernel) => [kernel.name, kernelNumber(kernel.name)].includes(name));
  const { element, keys } = current < 0 ? { element: overview(), keys: {} } : kernelView(DATA.kernels[current]);
  for (const key of Object.keys(viewKeys)) delete KEYS[key];
  Object.assign(KEYS, (viewKeys = keys));
  view.replaceChildren(element);
  view.scrollTop = 0;
  showTip(null);
  graph.choose(current);
  document.getElementById("overview-link").ariaCurrent = current < 0 ? "page" : null;
}

function go(direction, from = current) {
  const kernel = DATA.kernels[graph.neighbour(from, direction)];
  if (!kernel) return;
  current = DATA.kernels.indexOf(kernel);
  location.hash = kernel.name;
}

Object.assign(KEYS, {
  j: () => go(1),
  k: () => go(-1),
  o: () => (location.hash = "overview"),
  "/": () => filter.select(),
});
graph.element.addEventListener("keydown", (event) => {
  const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!direction) return;
  event.preventDefault();
  go(direction);
});
filter.addEventListener("input", () => graph.filter(filter.value));
filter.addEventListener("keydown", ({ key }) => {
  if (key === "Enter") go(1, -1);
  if (key === "Escape") graph.filter((filter.value = ""));
  if (key === "Enter" || key === "Escape") filter.blur();
});
addEventListener("hashchange", route);
document.getElementById("graph").append(graph.element);
route();

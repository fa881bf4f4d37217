// Each launch inherits what it shares with the other launches of its kernel: the listing, the buffers, the timeline.

DATA.kernels.forEach((launch, number) => Object.setPrototypeOf(launch, DATA.codes[launch.code]).number = number);

/** For each kernel, its launches in order. */
const KERNELS = grouped(DATA.kernels, (launch) => launch.source);
const launchesOf = ({ source }) => KERNELS.find(([first]) => first.source === source);
const totalUs = (launches) => sum(launches.map((launch) => launch.estimated_us));

/** A call of a vector function serves every op in that function. */
const opsOf = (step) => (step.function.length ? step.function.map(([, op]) => op) : [step.op]);

/** Ops of one type on one line have the same comment in the source, so the first of them holds the calls of all. */
const ownersOf = ({ origins }) =>
  origins.map(({ op, where }) => origins.findIndex((other) => other.op === op && other.where === where));

const kernelNumber = (name) => name.split("_")[0];
const kernelLink = (name, ...text) => html("a", { href: `#${name}` }, text.length ? text : name);
const boundText = ({ bound, work_bound: work }) => (bound === "launch" ? `launch, then ${work}` : bound);

function groupText(ops) {
  return grouped(ops, (op) => op).map((same) => (same.length > 1 ? `${same[0]}×${same.length}` : same[0])).join(" · ");
}

const kernelTip = (kernel) =>
  `${kernel.name}\n${groupText(kernel.ops)}\n${kernel.unit} kernel, ${micros(kernel.estimated_us)} modelled, ` +
  `bound by ${boundText(kernel)}`;

const launchLinks = (launches, chosen) => html("p.launch-links", {}, launches.map((launch) =>
  html("a", { href: `#${launch.name}`, tip: kernelTip(launch), "aria-current": launch === chosen ? "page" : null },
    kernelNumber(launch.name))));

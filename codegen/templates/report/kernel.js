// One kernel. Its panels share a selection: an op, a call or a buffer, and the calls that belong to it.

const OPEN_LAUNCHES = 16;

function newSelection(kernel) {
  const [all, owners] = [kernel.listing.steps, ownersOf(kernel)];
  const watchers = [];
  let chosen = new Set();
  const selection = {
    isEmpty: true,
    keys: {},
    has: (step) => chosen.has(step),
    watch: (watcher) => watchers.push(watcher),
    set({ op, step, buffer, steps = [] }) {
      if (step !== undefined) [op, steps] = [all[step].op ?? undefined, [step]];
      else if (op !== undefined) steps = range(all.length).filter((number) => opsOf(all[number]).includes(owners[op]));
      chosen = new Set(steps);
      Object.assign(selection, { op, owner: owners[op], step, buffer, isEmpty: !chosen.size });
      for (const watcher of watchers) watcher();
    },
  };
  return selection;
}

function tensorsPanel(kernel) {
  const row = DATA.inputs.length + kernel.number;
  const link = (word) => (other) => {
    const name = DATA.kernels[other - DATA.inputs.length]?.name;
    return name && [` ${word} `, kernelLink(name, kernelNumber(name))];
  };
  const tensor = (argument) => {
    const edges = argument.role === "weight" ? [] : DATA.edges.filter((edge) => edge.tensor === argument.name);
    return html("tr", {},
      html("td", {}, argument.name),
      html("td.number", {}, typeOf(argument)),
      html("td.muted", {}, DATA.state.some((pair) => pair.input === argument.name) ? "state" : argument.role,
        edges.filter((edge) => edge.to === row).map((edge) => edge.from).map(link("from")),
        edges.filter((edge) => edge.from === row).map((edge) => edge.to).map(link("to"))));
  };
  return panel("tensors", "Tensors", "the kernel's arguments", html("table", {}, kernel.arguments.map(tensor)));
}

function kernelFigures(kernel) {
  const reread = kernel.moved_bytes / kernel.footprint_bytes;
  const busy = kernel.busy_us[kernel.work_bound] / kernel.timeline.run_us;
  const waiting = busy < 0.5 ? `, busy ${percent(busy)} of the time; the rest is waiting` : "";
  return figures([
    ["Modelled time", micros(kernel.estimated_us), `${percent(kernel.estimated_us / DATA.estimated_us)} of all`],
    ["Bound by", boundText(kernel), limitText(kernel.work_bound) + waiting],
    ["Tile", shape(kernel.tile), `of ${shape(kernel.space)}${kernel.parts > 1 ? " in the widest part" : ""}`],
    ...(kernel.parts > 1 ? [["Parts", whole(kernel.parts), "run in turn"]] : []),
    ...(kernel.ub_bytes ? [["UB", bytes(kernel.ub_bytes), percent(kernel.ub_bytes / DATA.ub_capacity)]] : []),
    ["Footprint", bytes(kernel.footprint_bytes)],
    ["Moved", bytes(kernel.moved_bytes), reread > 1.05 ? `${reread.toFixed(1)}× the footprint` : null],
  ]);
}

function launchesOfKernel(kernel) {
  const launches = launchesOf(kernel);
  if (launches.length === 1) return null;
  const share = `${micros(totalUs(launches))} together, ${percent(totalUs(launches) / DATA.estimated_us)} of all`;
  const borrowed = kernel.first !== kernel.name &&
    [". Source and timeline are those of ", kernelLink(kernel.first, kernelNumber(kernel.first))];
  return html("details.siblings", { open: launches.length <= OPEN_LAUNCHES ? "" : null },
    html("summary", {}, `Launch ${launches.indexOf(kernel) + 1} of ${launches.length} of this kernel: ${share}`, borrowed),
    launchLinks(launches, kernel));
}

function kernelView(kernel) {
  const selection = newSelection(kernel);
  const count = kernel.ops.length;
  Object.assign(selection.keys, {
    "]": () => selection.set({ op: ((selection.op ?? -1) + 1) % count }),
    "[": () => selection.set({ op: ((selection.op ?? 0) + count - 1) % count }),
    Escape: () => selection.set({}),
  });
  const refusals = DATA.refusals.filter((edge) => [edge.producer.kernel, edge.consumer.kernel].includes(kernel.name));
  const element = html("div", {},
    html("h2", {}, kernel.name, " ", html(`span.badge.${kernel.unit}`, {}, kernel.unit)),
    kernelFigures(kernel),
    launchesOfKernel(kernel),
    notes([...kernel.notes, ...kernel.scalar_loops.map((loop) => `a scalar loop computes ${loop}`)]),
    html("div.columns", {},
      html("div.stack", {},
        timelinePanel(kernel, selection), memoryPanels(kernel, selection), kernel.tiles.map((_, part) => tilesPanel(kernel, part)),
        rooflinePanel(kernel), refusalsPanel(refusals), tensorsPanel(kernel)),
      html("div.stack.code", {}, opsPanel(kernel, selection), sourcePanel(kernel, selection))));
  return { element, selection, keys: selection.keys, number: kernel.number };
}

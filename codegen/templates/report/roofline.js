// Operations a second against operations for each byte, on logarithmic axes.

/** A gather touches far less than its footprint, which holds the whole table. */
const intensity = (kernel) => kernel.operations.count / Math.min(kernel.footprint_bytes, kernel.moved_bytes);
const rate = (kernel, us = kernel.estimated_us) => (1e6 * kernel.operations.count) / us;
const unlaunchedRate = (kernel) => rate(kernel, Math.max(kernel.estimated_us - kernel.launch_us, 0.001));

function logAxis(values, start, end) {
  const [least, most] = [Math.min(...values) / 2, Math.max(...values) * 2];
  const [low, high] = [least, most].map(Math.log10);
  const scale = linear(low, high, start, end);
  const decades = range(Math.floor(high) - Math.ceil(low) + 1).map((step) => 10 ** (Math.ceil(low) + step));
  return Object.assign((value) => scale(Math.log10(value)), { least, most, decades });
}

function drawRoofs(x, y, peaks) {
  const top = Math.max(...peaks.map(([, peak]) => peak));
  const slopes = Object.entries(DATA.roofs.memory).map(([name, perMicro]) => {
    const [speed, minor] = [1e6 * perMicro, name === "L2"];
    const from = Math.max(x.least, y.least / speed);
    const [x1, y1, x2, y2] = [x(from), y(from * speed), x(top / speed), y(top)];
    const turn = `translate(${x1},${y1}) rotate(${(Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI})`;
    const text = svg("text", { x: 22, y: minor ? -4 : 12, transform: turn }, `${name} ${metric(speed)}B/s`);
    return [rule(minor ? "roof.minor" : "roof", x1, y1, x2, y2), text];
  });
  const levels = peaks.map(([name, peak]) => {
    const start = x(peak / 1e6 / DATA.roofs.memory.L2);
    return [
      rule("roof", start, y(peak), x(x.most), y(peak)),
      label("end", start - 6, y(peak) - 1, `${name}, ${metric(peak)}OP/s`),
    ];
  });
  return [slopes, levels];
}

function drawRoofline(width, height, kernels, chosen) {
  const used = new Set(kernels.map((kernel) => kernel.operations.roof));
  const peaks = [...used].map((name) => [name, 1e6 * DATA.roofs.compute[name]]);
  const ridges = peaks.flatMap(([, peak]) => [peak / 3e7 / DATA.roofs.memory.L2, peak / 1e6 / DATA.roofs.memory.HBM]);
  const rates = [...kernels.map((kernel) => rate(kernel)), ...peaks.map(([, peak]) => peak)];
  const x = logAxis([...kernels.map(intensity), ...ridges], 46, width - 14);
  const y = logAxis(chosen ? [...rates, unlaunchedRate(chosen)] : rates, height - 32, 18);
  const dot = (kernel, classes, r, at = rate(kernel)) =>
    svg(`circle.dot.pickable.${kernel.unit}.${classes}`, {
      cx: x(intensity(kernel)), cy: y(at), r,
      tip: `${kernelTip(kernel)}\n${metric(at)}OP/s at ${metric(intensity(kernel))} operations a byte`,
      onclick: () => (location.hash = kernel.name),
    });
  const across = chosen && x(intensity(chosen));
  return [
    height,
    x.decades.map((at) => [rule("rule", x(at), 18, x(at), height - 32), label("middle", x(at), height - 19, metric(at))]),
    y.decades.map((at) => [rule("rule", 46, y(at), width - 14, y(at)), label("end", 41, y(at) + 3, metric(at))]),
    label("end", 41, 9, "OP/s"),
    label("middle", width / 2, height - 3, "operations for each byte of global memory touched"),
    drawRoofs(x, y, peaks),
    kernels.map((kernel) => dot(kernel, chosen ? "faded" : "", 4)),
    chosen && [
      rule("roof", across, y(rate(chosen)), across, y(unlaunchedRate(chosen))),
      dot(chosen, "unlaunched", 3.5, unlaunchedRate(chosen)),
      dot(chosen, "chosen", 5),
    ],
  ];
}

/** With `chosen`, the other kernels under the same roof are a background. */
function rooflinePanel(chosen) {
  const kernels = KERNELS.map((launches) => (launches.includes(chosen) ? chosen : launches[0])).filter(({ operations }) =>
    operations.count && (!chosen || operations.roof === chosen.operations.roof));
  if (chosen ? !kernels.includes(chosen) : !kernels.length) {
    return panel("roofline", "Roofline", "nothing to plot: data is moved, not computed");
  }
  const plot = chart("Roofline", (width) => drawRoofline(width, chosen ? 240 : 290, kernels, chosen));
  if (chosen) {
    const subtitle = `${metric(chosen.operations.count)} operations at ${metric(rate(chosen))}OP/s, modelled`;
    return panel("roofline", "Roofline", subtitle, [plot, caption("The hollow dot leaves out the launch.")]);
  }
  const movers = KERNELS.length - kernels.length;
  const left = movers > 0 && caption(`Left out: ${counted(movers, "kernel")} with no arithmetic.`);
  return panel("roofline", "Roofline", "modelled, launch included", [plot, left]);
}

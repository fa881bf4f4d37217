// Numbers and names as text. The reader's locale plays no part.

const whole = (number) => number.toLocaleString("en-US");
const counted = (number, noun, plural = `${noun}s`) => `${whole(number)} ${number === 1 ? noun : plural}`;
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
const shape = (extents) => `[${extents.join(",")}]`;
const typeOf = (tensor) => tensor.dtype + shape(tensor.shape);
const rounded = (number) => (number >= 100 ? whole(Math.round(number)) : number.toFixed(number >= 10 ? 1 : 2));
const micros = (us) => (us < 1 ? `${Math.round(1000 * us)} ns` : `${rounded(us)} µs`);

function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 3);
  return power ? `${(count / 1024 ** power).toFixed(1)} ${["KiB", "MiB", "GiB"][power - 1]}` : `${count} B`;
}

function metric(number) {
  const power = Math.min(Math.max(Math.floor(Math.log10(number) / 3 + 1e-9), 0), 5);
  return Number((number / 1000 ** power).toPrecision(3)) + ["", " k", " M", " G", " T", " P"][power];
}

function shortened(text, room) {
  if (text.length <= room) return text;
  const head = Math.floor((room - 1) / 2);
  return room < 5 ? "" : `${text.slice(0, head)}…${text.slice(head + 1 - room)}`;
}

/** An ONNX node's place repeats the file's name, which the page has said already. */
const place = (where) => /^.*?: node '(.*)'$/s.exec(where)?.[1] ?? where;

const PIPES = {
  S: ["scalar", "scalar unit"],
  MTE2: ["load", "loads from global memory"],
  MTE1: ["load", "loads from L1 into L0"],
  M: ["compute", "matrix products"],
  V: ["compute", "vector arithmetic"],
  FIX: ["store", "stores from L0C"],
  MTE3: ["store", "stores to global memory"],
};
const pipeOf = (lane) => lane.split(" ").at(-1);
const limitText = (bound) => (bound === "memory" ? "the shared HBM and L2" : PIPES[pipeOf(bound)][1]);
const hueOf = (lane) => PIPES[pipeOf(lane)][0];

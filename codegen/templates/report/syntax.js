// AscendC as numbered, coloured lines.

const TOKENS = new RegExp(
  [
    /(\/\/.*)/,
    /(#include|\b(?:auto|const|constexpr|else|extern|for|if|inline|namespace|return|template|using|void|__\w+__)\b)/,
    /("[^"]*"|\b\d[\w.]*)/,
    /(\b[A-Z]\w*(?=(?:<[^()]*>)?\())/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);
const SYNC = /^\s*(SetFlag|WaitFlag|PipeBarrier)</;
const TOKEN_CLASSES = ["comment", "keyword", "literal", "call"];

function highlighted(line) {
  const parts = [];
  let end = 0;
  for (const match of line.matchAll(TOKENS)) {
    const kind = TOKEN_CLASSES[match.slice(1).findIndex(Boolean)];
    parts.push(line.slice(end, match.index), html(`span.${kind}`, {}, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, line.slice(end)];
}

function sourceLine(line, classes, attributes = {}) {
  const [, indent, code] = /^( *)(.*)$/s.exec(line);
  return html(`div.line.${classes}.${SYNC.test(line) ? "sync" : ""}`, { style: `--indent: ${indent.length}`, ...attributes },
    html("span.indent", {}, indent), highlighted(code));
}

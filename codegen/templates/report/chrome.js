// What both pages have: the tooltip, the keys and the theme.

const tooltip = document.getElementById("tip");

function showTip(target, x, y) {
  while (target && !target.tip) target = target.parentElement;
  tooltip.hidden = !target;
  if (!target) return;
  tooltip.textContent = target.tip;
  tooltip.style.left = "0";
  const { width, height } = tooltip.getBoundingClientRect();
  tooltip.style.left = `${Math.max(Math.min(x + 12, innerWidth - width - 8), 0)}px`;
  tooltip.style.top = `${y + height + 24 > innerHeight ? y - height - 10 : y + 16}px`;
}

addEventListener("pointermove", (event) => showTip(event.target, event.clientX, event.clientY));
addEventListener("keydown", () => showTip(null));
addEventListener("keyup", ({ key, target }) => {
  const box = target.getBoundingClientRect();
  if (key === "Tab") showTip(target, box.left, box.bottom - 10);
});

const KEYS = { t: switchTheme };

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || (event.altKey && event.key.startsWith("Arrow")) ||
    event.target.matches("input") || !KEYS[event.key]) return;
  event.preventDefault();
  KEYS[event.key]();
});

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
}

document.getElementById("theme").addEventListener("click", switchTheme);

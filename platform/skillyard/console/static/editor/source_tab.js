// The YAML tab. What is typed here is saved exactly as it is typed.
import { byId, h } from "./dom.js";
import { advance, draft, on } from "./draft.js";
import { showTab } from "./tabs.js";

const [box, gutter] = [byId("source"), byId("line-numbers")];

function drawGutter() {
  const wrong = new Set(draft.problems.map(({ line }) => line));
  const lines = box.value.split("\n").map((_, at) => (wrong.has(at + 1) ? h("mark", null, `${at + 1}\n`) : `${at + 1}\n`));
  const numbers = new DocumentFragment();
  for (const line of lines) numbers.append(line);
  gutter.replaceChildren(numbers);
  gutter.scrollTop = box.scrollTop;
}

export function showLine(line) {
  showTab("yaml");
  const lines = box.value.split("\n");
  const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
  box.focus();
  box.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
  box.scrollTop = (line - 1) * parseFloat(getComputedStyle(box).lineHeight) - box.clientHeight / 3;
}

box.addEventListener("input", () => advance({ source: box.value }, { within: "source", selected: null }));
box.addEventListener("scroll", () => (gutter.scrollTop = box.scrollTop));

on("edited checked", () => {
  const { source } = draft.now;
  // Until the server has written an edit out, typing here would be typing over it.
  box.readOnly = !draft.mayEdit || source === undefined;
  if (source !== undefined && box.value !== source.replace(/\r\n?/g, "\n")) box.value = source;
  drawGutter();
});

// The count of problems under the diagram, and the list that leads to each.
import { revealSelected } from "./canvas.js";
import { byId, h, icon, redraw } from "./dom.js";
import { draft, on, select } from "./draft.js";
import { showLine } from "./source_tab.js";
import { isDrawable } from "./steps.js";
import { showTab } from "./tabs.js";

const [box, count] = [byId("problems"), byId("problem-count")];

function goTo({ at, line }) {
  if (byId("diagram").hidden || !isDrawable(draft.now.document)) return showLine(line);
  select(at ?? null);
  revealSelected();
  const control = showTab(at ? "step" : "workflow").querySelector("[aria-invalid=true]");
  if (control) control.focus();
  else if (!at) showLine(line);
}

export function showProblems() {
  box.open = true;
  box.querySelector("button")?.focus();
}

on("checked", () => {
  const { problems } = draft;
  const text = `${problems.length || "No"} ${problems.length === 1 ? "problem" : "problems"}`;
  const entry = (problem, at) => h("li", null, h("button", { "data-key": at, onclick: () => goTo(problem) }, h("small", null, `Line ${problem.line}`), " ", problem.message));
  if (count.textContent !== text) count.replaceChildren(icon(problems.length ? "warning" : "check"), text);
  count.className = problems.length ? "bad toned" : "good toned";
  if (problems.length && !isDrawable(draft.now.document)) box.open = true;
  redraw(byId("problem-list"), () => problems.map(entry));
});

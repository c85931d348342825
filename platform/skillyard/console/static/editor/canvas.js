// The diagram in the editor: keeps it drawn, and takes its clicks and keys.
import { chooseGap, chooseOffer } from "./choices.js";
import { add, move, nudge, remove } from "./commands.js";
import { byId, h, icon, keyed, patch, redraw, rove } from "./dom.js";
import { draft, on, read, select } from "./draft.js";
import { draggable } from "./dragging.js";
import { drawFlow } from "./flow.js";
import { isDrawable } from "./steps.js";
import { showTab } from "./tabs.js";

const canvas = byId("diagram");
const stops = () => [...canvas.querySelectorAll("[data-key]")];
const pathAt = (element) => JSON.parse(element.closest("[data-step]")?.dataset.step ?? "null");
let stop = "start"; // the key of the diagram's one stop for Tab

function draw() {
  const { now, run } = draft;
  if (now.document === undefined) return;
  if (!isDrawable(now.document)) {
    const why = "The YAML cannot be read as a workflow. Mend it in the YAML tab, or undo the last edit.";
    return h("div.empty", null, icon("warning"), h("h2", null, "There is nothing to draw"), h("p", null, why));
  }
  const flow = drawFlow(now.document, { ...draft, isLive: true, run: run && { ...run, isStale: run.version !== now } });
  const current = keyed(stop, flow) ?? keyed("start", flow);
  for (const one of flow.querySelectorAll("[data-key]")) one.tabIndex = one === current ? 0 : -1;
  if (!canvas.querySelector(".flow")) return flow;
  patch(canvas.firstChild, flow);
}

export function focusSelected() {
  (keyed(`step ${draft.selected}`, canvas) ?? keyed("start", canvas))?.focus();
}

export function revealSelected() {
  canvas.querySelector("[data-selected]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

export async function moveByChoice(path) {
  const gap = await chooseGap(path);
  if (!gap) return;
  move(path, gap);
  focusSelected();
}

canvas.addEventListener("focusin", ({ target }) => (stop = target.dataset.key ?? stop));

canvas.addEventListener("click", async ({ target, detail }) => {
  const gap = target.closest("[data-gap]");
  if (gap) {
    const offer = await chooseOffer(gap.ariaLabel);
    if (!offer) return;
    add(offer, JSON.parse(gap.dataset.gap));
    showTab("step");
    return focusSelected();
  }
  if (!target.closest("[data-step], [data-key]")) return;
  select(pathAt(target));
  const panel = showTab(draft.selected ? "step" : "workflow");
  // A click with no count is the Enter key's.
  if (detail === 0) panel.querySelector("input:enabled")?.focus();
  else focusSelected();
  if (target.closest(".outcome")) panel.querySelector(".round")?.scrollIntoView({ block: "center" });
});

canvas.addEventListener("keydown", (event) => {
  const path = draft.mayEdit && pathAt(event.target);
  const direction = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (event.ctrlKey || event.metaKey) return;
  if (path && event.altKey && direction) nudge(path, direction);
  else if (path && ["Delete", "Backspace"].includes(event.key)) remove(path);
  else if (path && event.key.toLowerCase() === "m") return event.preventDefault(), moveByChoice(path);
  else return void (rove(event, stops()) && pathAt(document.activeElement) && select(pathAt(document.activeElement)));
  event.preventDefault();
  focusSelected();
});

draggable(canvas, (target) => {
  const from = pathAt(target);
  return from && { from, step: read(from), element: target.closest(".block") };
});

// What is being typed is drawn when it has been sent, which keeps typing quick in a long workflow.
on("reshaped saving selected tested", () => redraw(canvas, draw));
on("edited checked", () => (canvas.inert = draft.now.document === undefined));

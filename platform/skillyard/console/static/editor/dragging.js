// Dragging, by pointer events so that a mouse, a pen and a finger all do it. The nearest gap takes the drop.
import { add, attach, move } from "./commands.js";
import { announce, byId, h, icon } from "./dom.js";
import { draft } from "./draft.js";
import { idOf, kindOf, mayServeAs } from "./steps.js";
import { showTab } from "./tabs.js";
import { isSame } from "./tree.js";

const SLACK = 5;
const EDGE = 48;
const canvas = byId("diagram");

// `pick` says what a press takes hold of: { step, offer } from the palette, or { step, from, element }.
export function draggable(container, pick) {
  container.addEventListener("pointerdown", (press) => {
    // A finger takes a step by its icon, and scrolls by anything else.
    const isGrip = press.pointerType !== "touch" || press.target.closest(".tile");
    const held = draft.mayEdit && press.button === 0 && isGrip && pick(press.target);
    if (held) follow(press, held);
  });
}

function follow(press, held) {
  const listening = new AbortController();
  const listen = (name, listener) => addEventListener(name, listener, { signal: listening.signal, capture: true });
  let drag;
  listen("pointermove", (point) => {
    if (!drag && Math.hypot(point.x - press.x, point.y - press.y) > SLACK) drag = new Drag(held);
    drag?.moveTo(point);
  });
  listen("keydown", () => drag?.end()); // Escape, or a key that may change the steps under it
  listen("pointercancel", () => (listening.abort(), drag?.end()));
  listen("pointerup", () => {
    // The click that ends a drag is not a click on what it began on.
    if (drag) listen("click", (click) => click.stopPropagation());
    setTimeout(() => listening.abort());
    drag?.drop();
  });
}

class Drag {
  constructor(held) {
    const kind = kindOf(held.step);
    this.held = held;
    this.ghost = h("div.ghost", { "data-kind": kind }, h("span.tile", null, icon(kind ?? "warning")), idOf(held.step));
    document.body.append(this.ghost);
    held.element?.classList.add("lifted");
    canvas.dataset.dragging = ["gap", ...["fallback", "undo"].filter((role) => mayServeAs(role, held.step))].join(" ");
    this.frame = requestAnimationFrame(() => this.scroll());
  }

  moveTo(point) {
    if (!this.ghost.isConnected) return;
    this.point = point;
    this.ghost.style.translate = `${point.x + 10}px ${point.y + 10}px`;
    this.aimAt(this.targetAt(point));
  }

  aimAt(target) {
    this.target?.classList.remove("aimed");
    this.target = target;
    target?.classList.add("aimed");
  }

  targetAt({ x, y }) {
    const under = document.elementFromPoint(x, y);
    if (!canvas.contains(under)) return null;
    const isFree = (element) => !this.held.element?.contains(element);
    const socket = under.closest("[data-role]");
    if (socket && isFree(socket)) return socket;
    const distance = (gap) => {
      const box = gap.getBoundingClientRect();
      return Math.hypot((x - box.x - box.width / 2) / 2, y - box.y - box.height / 2);
    };
    const gaps = [...canvas.querySelectorAll("[data-gap]")].filter(isFree).map((gap) => [distance(gap), gap]);
    return gaps.reduce((best, one) => (one[0] < best[0] ? one : best), [Infinity, null])[1];
  }

  scroll() {
    const box = canvas.getBoundingClientRect();
    const speed = (at, low, high) => (Math.max(0, at - high + EDGE) - Math.max(0, low + EDGE - at)) / 3;
    if (this.target) {
      const [across, down] = [speed(this.point.x, box.left, box.right), speed(this.point.y, box.top, box.bottom)];
      canvas.scrollBy(across, down);
      if (across || down) this.moveTo(this.point);
    }
    this.frame = requestAnimationFrame(() => this.scroll());
  }

  drop() {
    const { target, held } = this;
    this.end();
    if (!target) return announce("Nothing was moved.");
    const gap = JSON.parse(target.dataset.gap ?? "null");
    if (!gap) attach(held, JSON.parse(target.closest("[data-step]").dataset.step), target.dataset.role);
    else if (held.offer) add(held.offer, gap);
    else if (![0, 1].some((after) => isSame(gap.path, held.from.with(-1, held.from.at(-1) + after)))) move(held.from, gap);
    else return;
    showTab("step");
    canvas.querySelector("[data-selected] > .head")?.focus();
  }

  end() {
    cancelAnimationFrame(this.frame);
    this.aimAt(null);
    this.ghost.remove();
    this.held.element?.classList.remove("lifted");
    delete canvas.dataset.dragging;
  }
}

// The palette: drag from it, or press an entry to add it after the selected step.
import { focusSelected } from "./canvas.js";
import { add, nextGap, stepFor } from "./commands.js";
import { announce, byId, h, redraw, rove } from "./dom.js";
import { draft, on } from "./draft.js";
import { draggable } from "./dragging.js";
import { MORE, drawOffer, kindOffers, skillOffers } from "./offers.js";
import { isDrawable } from "./steps.js";
import { showTab } from "./tabs.js";

const PAUSE_MS = 120;
const [search, list] = [byId("palette-search"), byId("offers")];
const entries = () => [...list.querySelectorAll("button")];
let offers = [];
let timer;

async function find() {
  const query = search.value;
  const kinds = kindOffers(query);
  const skills = await skillOffers(query).catch((failure) => ({ offers: [], failure }));
  if (query !== search.value) return;
  const note = skills.failure?.message ?? (skills.hasMore ? MORE : !skills.offers.length && "No skill that your key may use matches.");
  redraw(list, () => {
    offers = [...kinds, ...skills.offers];
    return [group("Steps", kinds), group("Skills", skills.offers), note && h("small.note", null, note)];
  });
  if (query) announce(`${kinds.length + skills.offers.length}${skills.hasMore ? " or more" : ""} found.`);
}

function group(title, members) {
  const entry = (offer) => {
    const attributes = { "data-key": `${offer.kind} ${offer.title}`, "data-offer": offers.indexOf(offer), title: offer.about };
    return h("li", null, h("button.offer", { ...attributes, tabindex: offer === offers[0] ? 0 : -1 }, drawOffer(offer)));
  };
  return members.length > 0 && [h("h2", null, title), h("ul", { "aria-label": title }, members.map(entry))];
}

const offerAt = (target) => offers[target.closest("[data-offer]")?.dataset.offer];

search.addEventListener("input", () => {
  clearTimeout(timer);
  timer = setTimeout(find, PAUSE_MS);
});

search.addEventListener("keydown", async (event) => {
  if (!["ArrowDown", "Enter"].includes(event.key) || event.isComposing) return;
  event.preventDefault();
  clearTimeout(timer);
  await find();
  entries()[0]?.[event.key === "Enter" ? "click" : "focus"]();
});

list.addEventListener("keydown", (event) => rove(event, entries()) ?? (event.key === "ArrowUp" && search.focus()));

list.addEventListener("click", ({ target }) => {
  const offer = offerAt(target);
  if (!offer) return;
  add(offer, nextGap());
  showTab("diagram");
  showTab("step");
  focusSelected();
});

draggable(list, (target) => {
  const offer = offerAt(target);
  return offer && { offer, step: stepFor(offer) };
});

on("edited checked", () => (byId("palette").inert = !isDrawable(draft.now.document)));
if (!byId("palette").hidden) find();

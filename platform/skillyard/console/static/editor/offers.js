// What can be added to a flow: the kinds of step, and the skills that the server finds for this key.
import { h, icon } from "./dom.js";
import { get } from "./server.js";
import { KINDS } from "./steps.js";

export const MORE = "There are more. Type to narrow them down.";

export const matches = (text, query) => query.toLowerCase().split(/\s+/).every((word) => text.toLowerCase().includes(word));

export function kindOffers(query) {
  return Object.entries(KINDS)
    .filter(([kind, { title, about }]) => about && matches(`${kind} ${title} ${about}`, query))
    .map(([kind, { title, about }]) => ({ kind, title, about }));
}

export async function skillOffers(query) {
  const { skills, has_more } = await get("skills", { q: query });
  return { offers: skills.map((skill) => ({ kind: "call", skill, title: skill.name, about: skill.description })), hasMore: has_more };
}

export function drawOffer({ kind, title, about }) {
  return [
    h("span.tile", { "data-kind": kind }, icon(kind)),
    h("span.words", null, h("strong", null, title), h("small", null, about)),
  ];
}

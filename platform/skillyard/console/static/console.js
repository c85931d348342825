// What every page does. Handlers are on the document, so they outlive a live page's updates.
const REFRESH_MS = 2000;

document.addEventListener("click", ({ target }) => {
  const opener = target.closest("[data-opens]");
  if (opener) document.getElementById(opener.dataset.opens).showModal();
  target.closest("[data-closes]")?.closest("dialog").close();
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, select")) return;
  const search = document.querySelector("[data-search]");
  if (!search) return;
  event.preventDefault();
  search.select();
});

// A second click must not send a decision twice.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (event.defaultPrevented || form.method !== "post") return;
  if (form.ariaBusy) event.preventDefault();
  form.ariaBusy = "true";
  setTimeout(() => (form.ariaBusy = null), 10_000);
});
addEventListener("pageshow", () => {
  for (const form of document.forms) form.ariaBusy = null;
});

// A list that scrolls by itself starts at its chosen row.
for (const row of document.querySelectorAll("[data-scrolls] [aria-current]")) {
  const list = row.closest("[data-scrolls]");
  list.scrollTop = row.offsetTop - list.clientHeight / 2;
}

// A part marked data-live is read again until it comes back without the mark.
async function refresh() {
  const shown = document.querySelector("[data-live]");
  if (!shown) return;
  const isInUse = () => shown.querySelector("dialog[open]") || !getSelection().isCollapsed;
  if (!document.hidden && !isInUse()) {
    const reply = await fetch(location.href).catch(() => null);
    if (reply?.redirected) return location.reload();
    const page = new DOMParser().parseFromString(reply?.ok ? await reply.text() : "", "text/html");
    const fresh = page.getElementById(shown.id);
    if (fresh && !isInUse()) replace(shown, fresh);
  }
  setTimeout(refresh, REFRESH_MS);
}

function replace(shown, fresh) {
  const states = [...shown.querySelectorAll("[id]")].map(({ id, open, scrollTop }) => ({ id, open, scrollTop }));
  const stops = (root) => [...root.querySelectorAll("a, button, summary, [tabindex]")];
  const nameOf = (stop) => stop.id || stop.href || stop.ariaLabel || stop.textContent;
  const focused = shown.contains(document.activeElement) && nameOf(document.activeElement);
  shown.replaceWith(fresh);
  for (const { id, open, scrollTop } of states) {
    const element = document.getElementById(id);
    if (element instanceof HTMLDetailsElement) element.open = open;
    if (element) element.scrollTop = scrollTop;
  }
  stops(fresh).find((stop) => nameOf(stop) === focused)?.focus({ preventScroll: true });
}

setTimeout(refresh, REFRESH_MS);

// A list to search and choose from, in a dialog.
import { h, redraw } from "./dom.js";

// `find(query)` gives { options, note }, and an option is { value, content, group }. Resolves to a value, if any.
export function pick(title, find) {
  const list = h("div.options", { id: "options", role: "listbox", "aria-label": title, tabindex: -1 });
  const status = h("small.note", { role: "status" }, "Loading…");
  const combobox = { role: "combobox", "aria-expanded": "true", "aria-controls": "options", "aria-autocomplete": "list" };
  const search = h("input", { ...combobox, "aria-label": "Search", placeholder: "Search", autocomplete: "off" });
  const dialog = h("dialog.picker", { "aria-label": title, closedby: "any" }, h("h2", null, title), search, list, status);
  const { promise, resolve } = Promise.withResolvers();
  let [options, active, finding] = [[], 0, null];

  function activate(at) {
    active = Math.max(0, Math.min(at, options.length - 1));
    list.querySelectorAll("[role=option]").forEach((option, index) => (option.ariaSelected = String(index === active)));
    search.setAttribute("aria-activedescendant", `option-${active}`);
    list.querySelector("[aria-selected=true]")?.scrollIntoView({ block: "nearest" });
  }

  function finish(value) {
    dialog.close();
    dialog.remove();
    resolve(value);
  }

  async function refresh() {
    const query = search.value;
    const found = await find(query).catch((failure) => ({ options: [], note: failure.message }));
    if (query !== search.value) return;
    options = found.options;
    status.textContent = found.note || (options.length ? "" : "Nothing matches.");
    redraw(list, () => options.map(({ value, content, group }, at) => [
      group !== options[at - 1]?.group && h("p", { "aria-hidden": "true" }, group),
      h("div", { id: `option-${at}`, role: "option", onclick: () => finish(value) }, content),
    ]));
    activate(0);
  }

  search.oninput = () => (finding = refresh());
  search.onkeydown = async (event) => {
    const direction = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if ((!direction && event.key !== "Enter") || event.isComposing) return;
    event.preventDefault();
    await finding;
    if (direction) activate(active + direction);
    else if (options.length) finish(options[active].value);
  };
  dialog.onclose = () => finish(undefined);
  document.body.append(dialog);
  dialog.showModal();
  finding = refresh();
  return promise;
}

// Sends each edit to be saved and checked, one request at a time.
import { byId } from "./dom.js";
import { advance, draft, emit, on, undo } from "./draft.js";
import { parse, stringify } from "./exact.js";
import { placed } from "./problems.js";
import { get, post } from "./server.js";

const PAUSE_MS = 250;
const RETRY_MS = 3000;
const address = `drafts/${byId("editor").dataset.draft}`;

// `standing` is the draft's status and revision, as of the version that is `stored`.
export const saving = { standing: null, stored: null, hasConflict: false, failure: null };
// An edit that was sent may have been stored, so undoing it before its reply is not yet saved either.
export const isSaved = () => !saving.stored || (saving.stored === draft.now && sent === draft.now);

let sent, checked, running, timer;

export async function load() {
  const reply = await get(address);
  accept(draft.now, reply);
  emit("edited reshaped");
}

// Resolves once the server has seen the present version, to whether it could.
export async function settled() {
  clearTimeout(timer);
  await (running ??= sync().finally(() => (running = null)));
  return checked === draft.now;
}

async function sync() {
  try {
    // A new sign-in has a new CSRF token, which reading the draft brings.
    if ([401, 403].includes(saving.failure?.status)) await get(address);
    while (checked !== draft.now) {
      const version = draft.now;
      [sent, checked] = [version, null];
      accept(version, await post(address, { ...fieldsOf(version), revision: saving.standing.revision }));
    }
    saving.failure = null;
  } catch (failure) {
    saving.failure = failure;
    if (![404, 413, 422].includes(failure.status)) timer = setTimeout(settled, RETRY_MS);
  }
  emit("saving");
}

function fieldsOf({ source, document, earlier }) {
  return source === undefined ? { document: stringify(document), source: earlier } : { source };
}

function accept(version, reply) {
  const isNew = version.document === undefined || Object.keys(reply.skills).some((use) => !draft.skills.has(use));
  version.source = reply.source;
  version.document ??= parse(reply.document);
  sent = checked = version;
  saving.hasConflict = !reply.draft;
  if (reply.draft) Object.assign(saving, { standing: reply.draft, stored: version });
  for (const [use, skill] of Object.entries(reply.skills)) draft.skills.set(use, skill);
  draft.problems = placed(reply.problems, version.document);
  draft.inputs = reply.inputs ?? draft.inputs;
  emit(isNew ? "reshaped checked saving" : "checked saving");
}

// Either way the other version stays in the history, one undo or redo away.
export async function resolveConflict({ keepsMine }) {
  await settled();
  const reply = await get(address);
  advance({ source: reply.source }, { selected: null });
  accept(draft.now, reply);
  if (keepsMine) undo();
}

export async function saveCopy() {
  const reply = await post("drafts", fieldsOf(draft.now));
  saving.stored = sent = draft.now;
  location.assign(`/console/workflows/drafts/${reply.draft.id}`);
}

export async function submit() {
  if (!(await settled()) || !isSaved()) throw new Error("The draft is not saved yet.");
  saving.standing = (await post(`${address}/submit`, { revision: saving.standing.revision })).draft;
  emit("saving");
}

on("edited", () => {
  clearTimeout(timer);
  timer = setTimeout(settled, PAUSE_MS);
});

addEventListener("beforeunload", (event) => {
  document.activeElement.blur(); // which commits a name that is being typed
  if (isSaved()) return;
  settled();
  event.preventDefault();
});

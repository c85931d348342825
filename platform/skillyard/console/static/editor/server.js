// Requests to the console. A failure has a message for people, and `status` 0 if nothing answered.
let csrf;

export const get = (path, query = {}) => send(`${path}?${new URLSearchParams(query)}`);
export const post = (path, fields) => send(path, { method: "POST", body: new URLSearchParams({ ...fields, csrf }) });

async function send(path, options) {
  const headers = { Accept: "application/json" };
  const reply = await fetch(`/console/editor/${path}`, { headers, signal: AbortSignal.timeout(60_000), ...options }).catch(() => null);
  if (!reply) throw failure(0, "The server is not answering.");
  if (reply.redirected) throw failure(401, "Your sign-in has ended. Sign in again in another tab, and leave this one open.");
  const body = await reply.json().catch(() => null);
  if (!reply.ok || !body) throw failure(reply.status, body?.message ?? `The server failed, with status ${reply.status}.`);
  csrf = body.csrf ?? csrf;
  return body;
}

const failure = (status, message) => Object.assign(new Error(message), { status });

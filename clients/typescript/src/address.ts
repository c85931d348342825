/** Finds the server's URL and the API key. */

import { readFileSync } from "node:fs";
import { join } from "node:path";

import { Invalid, SkillyardError, Unauthenticated } from "./errors.js";

export interface Address {
  /** By default `SKILLYARD_URL`, then the local stack's. It may have a path prefix. */
  url?: string | undefined;
  /** By default `SKILLYARD_API_KEY`, then the local stack's, which is never sent to another machine. */
  apiKey?: string | undefined;
  /** Where the local stack is. By default `SKILLYARD_HOME`, then `./.skillyard`. */
  home?: string | undefined;
}

const LOOPBACK = /^(localhost|127(\.\d+){3}|\[::1\])$/;

export function locate(given: Address): { url: string; apiKey: string } {
  const home = given.home || process.env.SKILLYARD_HOME || ".skillyard";
  const named = given.url || process.env.SKILLYARD_URL;
  const url = parseUrl(named || ofLocalStack(home, "url"));
  const key = given.apiKey ?? (process.env.SKILLYARD_API_KEY || undefined);
  if (key === undefined && named && !LOOPBACK.test(url.hostname)) {
    throw new Unauthenticated(
      `There is no API key for ${url}: set SKILLYARD_API_KEY. The local stack's key is never sent to another machine.`,
    );
  }
  const apiKey = (key ?? ofLocalStack(home, "api_key")).trim();
  if (!/^[ -~]+$/.test(apiKey)) {
    throw new Unauthenticated(
      "The API key (SKILLYARD_API_KEY) is empty or holds characters that no key has. Copy it again.",
    );
  }
  return { url: (url.origin + url.pathname).replace(/\/+$/, ""), apiKey };
}

function parseUrl(text: string): URL {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password || url.search || url.hash) {
    // The text is not repeated, because a password or a key may have been put there.
    throw new Invalid(
      "The server's URL (SKILLYARD_URL) must look like http://HOST:PORT or https://HOST/PREFIX.",
    );
  }
  return url;
}

function ofLocalStack(home: string, name: "url" | "api_key"): string {
  try {
    return JSON.parse(readFileSync(join(home, "addresses.json"), "utf8"))[name].toString();
  } catch (cause) {
    throw new SkillyardError(
      `SKILLYARD_${name.toUpperCase()} is not set, and no local stack is running in ${home}. Set it, or run \`skillyard up\`.`,
      { cause },
    );
  }
}

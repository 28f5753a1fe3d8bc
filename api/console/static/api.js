// Calls the service's public routes. Paths are relative, so the console works under any prefix.
// Every call has a time limit, so that a stalled connection is reported and replaced.

import { inSession, sessionSignal, state } from "./state.js";

const READ_SECONDS = 8;
const TRANSFER_SECONDS = 300; // for a request that changes something, or an answer that holds files
const SLOWEST_BYTES_A_SECOND = 100_000;
const SILENCE_SECONDS = 25; // The service pings an idle stream every 10 s.

class Refusal extends Error {
  /** A `status` of 0 means that no answer came. */
  constructor(status, { message, param, code }) {
    super(message.replace(/ Send one as the header .*/, "")); // That advice is for programs.
    Object.assign(this, { status, param, code });
  }

  /** Whether the same request would be refused again. */
  get isFinal() {
    return this.status >= 400 && this.status < 500 && ![408, 429].includes(this.status);
  }
}

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

/** `body` is sent as JSON, unless it is a file or a form. */
export function call(method, path, { body, headers, key } = {}) {
  const isJson = body && !(body instanceof Blob || body instanceof FormData);
  const seconds = method === "GET" ? READ_SECONDS : TRANSFER_SECONDS + (body?.size ?? 0) / SLOWEST_BYTES_A_SECOND;
  const signal = AbortSignal.timeout(Math.ceil(1000 * seconds));
  const options = { method, signal, body: isJson ? JSON.stringify(body) : body, headers: { ...headers } };
  if (isJson) options.headers["content-type"] = "application/json";
  return exchange(path, options, key, async (response) => parse((await response.text()) || "null"));
}

export function fetchFile(path) {
  return exchange(path, { signal: AbortSignal.timeout(1000 * TRANSFER_SECONDS) }, undefined, (response) => response.blob());
}

/** Calls `handle(bytes)` with each piece of an answer as it arrives. */
export function stream(path, signal, handle) {
  return exchange(path, { signal }, undefined, async (response) => {
    const reader = response.body.getReader();
    for (let read = await reader.read(); !read.done; read = await reader.read()) handle(read.value);
  });
}

/** Calls `handle(name, data)` for each of a job's events, and rejoins the stream until `done`. */
export async function watch(id, signal, handle) {
  let isDone = false;
  while (!signal.aborted && !isDone) {
    const stalled = new AbortController();
    const countDown = () => setTimeout(() => stalled.abort(), 1000 * SILENCE_SECONDS);
    const decoder = new TextDecoder();
    let timer = countDown();
    let rest = "";
    try {
      // Not EventSource, which hides the pings, and so cannot tell a quiet stream from a stalled one.
      await stream(`v1/jobs/${id}/events`, AbortSignal.any([signal, stalled.signal]), (bytes) => {
        clearTimeout(timer);
        timer = countDown();
        const blocks = (rest + decoder.decode(bytes, { stream: true })).split("\n\n");
        rest = blocks.pop();
        for (const block of blocks) {
          const [, name, data] = block.match(/^event: (\w+)\ndata: (.*)/s) ?? [];
          if (name && !signal.aborted) handle(name, parse(data));
          isDone ||= name === "done";
        }
      });
    } catch (error) {
      if (!(error instanceof Refusal) || error.isFinal) return; // Polling finds out why.
    } finally {
      clearTimeout(timer);
    }
    await pause(1);
  }
}

function exchange(path, options, key = state.key, read) {
  const signal = AbortSignal.any([options.signal, sessionSignal()]);
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const answer = fetch(path, { ...options, signal, headers, cache: "no-store" }).then(async (response) => {
    if (response.ok) return read(response);
    const body = await response.json().catch(() => null);
    throw new Refusal(response.status, body?.error ?? { message: `The service answered ${response.status}.` });
  });
  return inSession(
    answer.catch((error) => {
      throw error instanceof Refusal ? error : new Refusal(0, { message: "The service did not answer." });
    }),
  );
}

// A seed may be past 2^53, where a number would be rounded. The service takes it as digits too.
function parse(text) {
  const isHuge = (value, source) => !Number.isSafeInteger(value) && /^\d+$/.test(source);
  return JSON.parse(text, (_, value, context) => (isHuge(value, context?.source) ? context.source : value));
}

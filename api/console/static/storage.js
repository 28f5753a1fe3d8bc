// What the browser keeps for each key: the unsent forms, and the form that made each job.
//
// A form's text is small, and is written at each keystroke: to sessionStorage, so that each tab has its own,
// and to localStorage, for the next new tab. Each file is written to IndexedDB once, and the text names it.
// Where storage is refused or full, the console still works and only forgets.

import { randomId } from "./dom.js";
import { inSession, state } from "./state.js";

const PREFIX = "inkmill.kept.";
const KEPT_DAYS = 7; // as long as the service keeps a job by default
const fileIds = new WeakMap();

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const opening = indexedDB.open("inkmill", 1);
opening.onupgradeneeded = () => opening.result.createObjectStore("drafts");
const database = settled(opening).catch(() => null);

async function inStore(mode, act) {
  try {
    return await settled(act((await database).transaction("drafts", mode).objectStore("drafts")));
  } catch {
    return undefined;
  }
}

const read = (key) => inSession(inStore("readonly", (store) => store.get(key)));
const write = (key, value) => inStore("readwrite", (store) => store.put(value, key));
const erase = (key) => inStore("readwrite", (store) => store.delete(key));
const everyOf = (...prefix) => IDBKeyRange.bound(prefix, [...prefix, []]);
const nameOf = (what) => `${PREFIX}${state.me.id}.${what}`;
const namesIn = (storage) => Object.keys(storage).filter((name) => name.startsWith(nameOf("")));

function remember(storage, what, text) {
  try {
    storage.setItem(nameOf(what), text);
  } catch {
    // It is full.
  }
}

/** A saved form as short text, which is the same for the same form. */
export function pack(saved) {
  return JSON.stringify(saved, (_, value) => {
    if (!value?.link?.startsWith?.("data:")) return value;
    if (!fileIds.has(value)) {
      fileIds.set(value, `${Date.now()}-${randomId()}`);
      write([state.me.id, "file", fileIds.get(value)], value);
    }
    return { fileId: fileIds.get(value) };
  });
}

/** A file that is no longer stored is left out. */
async function unpack(text) {
  const load = async (item) => {
    if (!item.fileId) return item;
    const file = await read([state.me.id, "file", item.fileId]);
    if (file) fileIds.set(file, item.fileId);
    return file;
  };
  const saved = JSON.parse(text);
  for (const [name, value] of Object.entries(saved)) {
    if (Array.isArray(value)) saved[name] = (await Promise.all(value.map(load))).filter(Boolean);
  }
  return saved;
}

export function saveDraft(model, saved) {
  const text = pack(saved);
  for (const storage of [sessionStorage, localStorage]) remember(storage, `draft.${model}`, text);
}

export async function loadDraft(model) {
  const name = nameOf(`draft.${model}`);
  const text = sessionStorage.getItem(name) ?? localStorage.getItem(name);
  return text ? unpack(text) : undefined;
}

export const saveRequest = (jobId, text) => write([state.me.id, "request", jobId], { text, time: Date.now() });
export const forgetRequest = (jobId) => erase([state.me.id, "request", jobId]);

export async function loadRequest(jobId) {
  const request = await read([state.me.id, "request", jobId]);
  return request && unpack(request.text);
}

/** The idempotency key for a request. It stays the same until `settleAttempt`, also across a reload. */
export function attemptKey(request) {
  const last = JSON.parse(sessionStorage.getItem(nameOf("attempt")));
  const attempt = last?.request === request ? last : { request, key: `console-${randomId()}` };
  remember(sessionStorage, "attempt", JSON.stringify(attempt));
  return attempt.key;
}

export const settleAttempt = () => sessionStorage.removeItem(nameOf("attempt"));

/** Every key's, since whoever signs out cannot know whose work the browser has kept. */
export function forgetAll() {
  for (const storage of [sessionStorage, localStorage]) {
    for (const name of Object.keys(storage)) if (name.startsWith(PREFIX)) storage.removeItem(name);
  }
  return inStore("readwrite", (store) => store.clear());
}

/** Drops old requests, and old files that no form names. */
export async function tidy() {
  const owner = state.me.id;
  const oldest = Date.now() - KEPT_DAYS * 86_400_000;
  const keysOf = async (range) => (await inSession(inStore("readonly", (store) => store.getAllKeys(range)))) ?? [];
  const texts = [sessionStorage, localStorage].flatMap((storage) => namesIn(storage).map((name) => storage[name]));
  const requests = (await inSession(inStore("readonly", (store) => store.getAll(everyOf(owner, "request"))))) ?? [];
  for (const [place, key] of (await keysOf(everyOf(owner, "request"))).entries()) {
    if (requests[place]?.time < oldest) erase(key);
    else texts.push(requests[place]?.text);
  }
  const named = texts.join();
  for (const key of await keysOf(everyOf(owner, "file"))) {
    if (parseInt(key[2]) < oldest && !named.includes(key[2])) erase(key);
  }
}

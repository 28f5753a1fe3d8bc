// Who is signed in. The key lies in localStorage, and every tab follows it.

import { call } from "./api.js";
import { byId, renew, show } from "./dom.js";
import { addView, change, restart, state } from "./state.js";
import { forgetAll, tidy } from "./storage.js";

const KEY = "inkmill.key";
const SIGNED_OUT = "inkmill.signed-out"; // Setting it tells the other tabs to drop their forms.
const LAST_OWNER = "inkmill.owner";

export const followStoredKey = () => restart({ key: localStorage.getItem(KEY) ?? "" });

/** Finds out whose the key is. An address that named another key's job is cleared. */
export async function identify() {
  const me = await call("GET", "v1/me");
  if (![null, me.id].includes(sessionStorage.getItem(LAST_OWNER))) history.replaceState(null, "", location.pathname);
  sessionStorage.setItem(LAST_OWNER, me.id);
  change({ me });
  await tidy();
}

/** After a 401. The key's forms stay in storage, for when it or its successor signs in. */
export function lockOut(message) {
  restart({ key: state.key, lockedOut: true, keyRefusal: state.key ? message : null });
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
}

/** The key in use stays until the service has accepted the one that was typed. */
export async function signIn() {
  const key = byId("key").value.trim();
  if (!key) return change({ keyRefusal: "Paste a key first." });
  try {
    await call("GET", "v1/me", { key });
  } catch (error) {
    const keyRefusal = error.status === 401 ? `That key was not accepted. ${error.message}` : error.message;
    return change({ keyRefusal });
  }
  useKey(key);
  byId("key-dialog").close();
}

/** Switches to `key`. `kept` holds the parts of the state that carry over. */
export function useKey(key, kept) {
  localStorage.setItem(KEY, key);
  restart({ ...kept, key });
}

export function signOut() {
  localStorage.removeItem(KEY);
  localStorage.setItem(SIGNED_OUT, Date.now());
  return leave();
}

function leave() {
  followStoredKey();
  history.replaceState(null, "", location.pathname);
  renew(byId("key"));
  return forgetAll();
}

addEventListener("storage", ({ key, newValue }) => {
  if (key === SIGNED_OUT && newValue) leave();
  if (key !== KEY && key !== null) return;
  followStoredKey();
  if (state.key) byId("key-dialog").close();
});

byId("key-dialog").addEventListener("close", () => {
  renew(byId("key"));
  if (!state.lockedOut) change({ keyRefusal: null });
});

let lastKey = null;

addView(({ key, me, keyRefusal }) => {
  if (key !== lastKey) {
    lastKey = key;
    renew(byId("search"));
    for (const box of byId("library-dialog").querySelectorAll("input")) renew(box);
  }
  const rights = me?.operator ? ", with an operator's rights" : "";
  const who = key ? `Signed in as ${me?.label}${rights}.` : "This server lets you in with no key.";
  show(byId("key-owner"), me && who);
  show(byId("key-refusal"), keyRefusal);
  byId("sign-out").hidden = !key;
});

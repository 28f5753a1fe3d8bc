// Ties the console together: which action each control starts, and what is polled.

import { copySecret, openAccount, refreshAccount, saveKey } from "./account.js";
import { pause } from "./api.js";
import { chooseModel, editResult, generate, listModels, receiveFiles, reuse, undo, varyResult } from "./composer.js";
import { byId } from "./dom.js";
import { refreshFleet } from "./fleet.js";
import "./history.js";
import * as jobs from "./jobs.js";
import { addToLibrary, openLibrary } from "./library.js";
import { followStoredKey, identify, lockOut, signIn, signOut } from "./session.js";
import { copyCode, showCode } from "./snippets.js";
import { download, downloadCaptions } from "./stage.js";
import { addView, change, sessionSignal, state } from "./state.js";

const POLL_SECONDS = 3;

async function start() {
  await Promise.all([identify(), listModels()]);
  await chooseModel();
  jobs.startHistory();
  jobs.followAddress();
  poll("history", jobs.refreshHistory);
  poll("job", jobs.refreshOpenJob);
  poll("fleet", async () => {
    const served = await refreshFleet();
    // A worker may have brought a model.
    if (served.some((name) => !state.models.some(({ id }) => id === name))) await listModels();
  });
}

/** Each poll has a loop of its own, so one that stalls holds up no other. It ends with the session. */
async function poll(name, refresh, { once = false } = {}) {
  const signal = sessionSignal();
  for (let isFirst = true; !signal.aborted; isFirst = false) {
    try {
      if (isFirst || once || !document.hidden) await refresh();
      if (state.outages[name]) change({ outages: { ...state.outages, [name]: null } });
      if (once) return;
    } catch (error) {
      if (signal.aborted) return;
      // While an operator changes the keys, this key's successor may be on its way.
      if (error.status !== 401) change({ outages: { ...state.outages, [name]: error.message } });
      else if (!state.account.isBusy) return lockOut(error.message);
    }
    await pause(POLL_SECONDS);
  }
}

let started = null;
addView(({ lockedOut }) => {
  if (lockedOut || started === sessionSignal()) return;
  started = sessionSignal();
  poll("start", start, { once: true });
});

/** Runs an action, and shows its error. */
async function act(action, event) {
  try {
    await action(event);
  } catch (error) {
    if (error.status === 401) lockOut(error.message);
    else if (error.name !== "AbortError") change({ refusal: error });
  }
}

/** If the action hides the control that had the focus, its section takes the focus. */
function on(id, type, action) {
  byId(id).addEventListener(type, async (event) => {
    event.preventDefault();
    change({ refusal: null });
    await act(action, event);
    await new Promise(requestAnimationFrame);
    const isLost = document.activeElement === document.body || !document.activeElement.checkVisibility();
    if (isLost) byId(id).closest("[tabindex='-1']")?.focus({ preventScroll: true });
  });
}

on("composer", "submit", generate);
on("model", "change", (event) => chooseModel(event.target.value));
on("undo", "click", undo);
on("cancel", "click", jobs.cancel);
on("cancel-group", "click", jobs.cancelGroup);
on("edit", "click", editResult);
on("vary", "click", varyResult);
on("reuse", "click", reuse);
on("download", "click", download);
on("captions", "click", downloadCaptions);
on("delete", "click", jobs.erase);
on("older", "click", jobs.loadOlder);
on("everyone", "change", (event) => {
  jobs.startHistory(event.target.checked);
  return Promise.all([jobs.refreshHistory(), refreshAccount()]);
});
on("code-button", "click", showCode);
on("languages", "change", showCode);
on("copy", "click", copyCode);
on("key-form", "submit", signIn);
on("sign-out", "click", signOut);
on("account-button", "click", openAccount);
on("usage-month", "change", () => refreshAccount());
on("key-editor", "submit", saveKey);
on("copy-secret", "click", copySecret);
on("library-button", "click", openLibrary);
on("library-dialog", "submit", addToLibrary);

// The second click of a double click may come after the first one's answer.
byId("generate").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
addEventListener("input", ({ target }) => target.id === "search" && change({ search: target.value }));
addEventListener("hashchange", () => state.form && jobs.followAddress());
addEventListener("paste", (event) => act(() => receiveFiles(event, event.clipboardData)));
addEventListener("drop", (event) => act(() => receiveFiles(event, event.dataTransfer)));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("keydown", (event) => {
  const isShortcut = event.key === "Enter" && (event.ctrlKey || event.metaKey);
  if (isShortcut && !document.querySelector("dialog[open]")) {
    event.preventDefault();
    if (!event.repeat) byId("composer").requestSubmit();
  }
});
addEventListener("click", ({ target }) => {
  if (target.dataset.opens) byId(target.dataset.opens).showModal();
  if ("closes" in target.dataset) target.closest("dialog").close();
});

followStoredKey();

// The dialog of usage, in which an operator also manages the keys.

import { call } from "./api.js";
import { byId, copy, duration, element, redraw, show, table } from "./dom.js";
import { useKey } from "./session.js";
import { addView, change, state } from "./state.js";

const LIMITS = {
  max_waiting: "Waiting jobs",
  max_running: "Running jobs",
  per_minute: "Jobs a minute",
  monthly_gpu_seconds: "GPU-seconds a month",
  max_stored_bytes: "Stored bytes",
};
const NAMES = { label: "Label", ...LIMITS, max_priority: "Highest priority" };
const PRIORITIES = ["low", "normal", "high"];
const SUMMED = ["jobs", "outputs", "megapixels", "audio_seconds", "gpu_seconds"];
const PLACES = { refusal: "account-refusal", secret: "new-secret", editing: "key-editor" };

/** The dialog can be taller than the screen, so it is scrolled to whatever has just appeared. */
function update(changes) {
  change({ account: { ...state.account, ...changes } });
  const shown = Object.keys(PLACES).find((name) => changes[name]);
  if (shown) requestAnimationFrame(() => byId(PLACES[shown]).scrollIntoView({ block: "nearest" }));
}

/** For an operator, the label of another key. */
export function labelOf(owner) {
  const { me, account } = state;
  return me && owner !== me.id ? (account.keys.find(({ id }) => id === owner)?.label ?? owner) : null;
}

async function readKeys(cursor = 0) {
  const page = await call("GET", `v1/keys?cursor=${cursor}`);
  return page.next ? page.data.concat(await readKeys(page.next)) : page.data;
}

/** Does `action`, if there is one, and then reads the keys and the month's usage again. */
export async function refreshAccount(action) {
  if (action && state.account.isBusy) return;
  update({ refusal: null });
  try {
    if (action) {
      update({ isBusy: true });
      await action().finally(() => update({ isBusy: false }));
    }
    const month = byId("usage-month").value;
    const lastDay = new Date(Date.UTC(month.slice(0, 4), month.slice(5), 0)).getUTCDate();
    const [usage, keys, me] = await Promise.all([
      call("GET", month ? `v1/usage?from=${month}-01&to=${month}-${lastDay}` : "v1/usage"),
      state.me.operator ? readKeys() : [],
      call("GET", "v1/me"),
    ]);
    change({ me });
    update({ usage: usage.data, keys });
  } catch (error) {
    if (error.name !== "AbortError") update({ refusal: error.message.replace(error.param, NAMES[error.param] ?? error.param) });
  }
}

export function openAccount() {
  byId("usage-month").value = new Date().toISOString().slice(0, 7);
  byId("account-dialog").showModal();
  return refreshAccount();
}

/** Makes a key, in which an empty limit gets the default. Or sends what was changed, and an empty limit is lifted. */
export function saveKey() {
  const { editing } = state.account;
  const typed = Object.fromEntries(new FormData(byId("key-editor")));
  const body = {};
  for (const name of Object.keys(NAMES)) {
    const text = typed[name].trim();
    if (text !== String(editing?.[name] ?? "")) body[name] = name in LIMITS ? Number(text) : text;
  }
  if (!editing) body.operator = "operator" in typed;
  return refreshAccount(async () => {
    if (!editing && !state.key && !body.operator && state.account.keys.length === 0) {
      throw new Error("The first key closes this server to anyone without one, so make it an operator's.");
    }
    const key = await call(editing ? "PATCH" : "POST", editing ? `v1/keys/${editing.id}` : "v1/keys", { body });
    byId("key-editor").reset();
    update({ editing: null });
    if (!editing) reveal(key, !state.key);
  });
}

/** If the page now needs this key itself, it signs in with it. */
function reveal({ label, key }, isNeeded) {
  if (isNeeded) useKey(key, { account: state.account, me: state.me });
  if (!byId("account-dialog").open) byId("account-dialog").showModal();
  update({ secret: { label, key, isCopied: false } });
}

export async function copySecret() {
  const { secret } = state.account;
  await copy(secret.key, byId("new-secret"));
  update({ secret: { ...secret, isCopied: true } });
}

function actions(key) {
  const button = (words, onclick) =>
    element("button", { type: "button", class: "quiet", "aria-label": `${words} ${key.label}`, onclick }, words);
  const rotate = async () => reveal(await call("POST", `v1/keys/${key.id}/rotate`), key.id === state.me.id);
  const revoke = async () => call("DELETE", `v1/keys/${key.id}`);
  const afterAsking = (question, action) => () => confirm(question) && refreshAccount(action);
  return element(
    "span",
    {},
    button("Change", () => update({ editing: key })),
    button("Rotate", afterAsking(`Replace the secret of ${key.label}? The old one stops working.`, rotate)),
    button("Revoke", afterAsking(`Revoke ${key.label}? This cannot be undone.`, revoke)),
  );
}

const count = (number) => number.toLocaleString(undefined, { maximumFractionDigits: 1 });

function shownLimit(name, limit) {
  if (name === "max_stored_bytes" && limit >= 1e9) return `${(limit / 1e9).toLocaleString()} GB`;
  return limit?.toLocaleString();
}

function keysTable(keys) {
  const row = (key) => [
    key.operator ? `${key.label} (operator)` : key.label,
    key.id,
    ...Object.keys(LIMITS).map((name) => shownLimit(name, key[name])),
    key.max_priority,
    key.revoked_at ? "Revoked" : actions(key),
  ];
  return table(["Label", "Id", ...Object.values(LIMITS), "Highest priority", ""], keys.map(row));
}

function editor(key) {
  const field = (words, attributes) => element("label", {}, words, element("input", attributes));
  const limit = ([name, words]) =>
    field(words, { name, type: "number", min: 0, step: "any", value: key?.[name], placeholder: key ? "none" : "default", title: "0 lifts it." });
  const priorities = PRIORITIES.map((name) => element("option", { selected: name === key?.max_priority }, name));
  const unset = !key && element("option", { value: "" }, "default");
  return [
    field("Label", { name: "label", required: true, value: key?.label }),
    ...Object.entries(LIMITS).map(limit),
    element("label", {}, "Highest priority", element("select", { name: "max_priority" }, unset, priorities)),
    key
      ? element("button", { type: "button", onclick: () => update({ editing: null }) }, "Keep as it is")
      : field("Operator", { name: "operator", type: "checkbox" }),
    element("button", { class: "primary" }, key ? "Save the key" : "Create a key"),
  ];
}

/** The month's sums for each key and model, the largest first. */
function usageTable(usage, keys) {
  const sums = new Map();
  for (const day of usage) {
    const place = JSON.stringify([day.owner, day.model]);
    const sum = sums.get(place);
    if (sum) for (const name of SUMMED) sum[name] += day[name];
    else sums.set(place, { ...day });
  }
  const row = ({ owner, model, jobs, outputs, megapixels, audio_seconds: spoken, gpu_seconds: seconds }) => [
    keys.find(({ id }) => id === owner)?.label ?? owner,
    model,
    ...[jobs, outputs, megapixels].map(count),
    duration(spoken),
    count(seconds),
  ];
  const rows = [...sums.values()].sort((one, other) => other.gpu_seconds - one.gpu_seconds).map(row);
  if (rows.length === 0) return element("p", { class: "hint" }, "Nothing was used in this month.");
  return table(["Key", "Model", "Jobs", "Outputs", "Megapixels", "Speech", "GPU-seconds"], rows);
}

/** The signed-in key's limits, with the month's use beside its cap. */
function limitsTable(me, usage) {
  const used = usage.filter(({ owner }) => owner === me.id).reduce((sum, day) => sum + day.gpu_seconds, 0);
  const row = (name) => {
    const limit = shownLimit(name, me[name]);
    return [LIMITS[name], name === "monthly_gpu_seconds" ? `${count(used)} used of ${limit}` : limit];
  };
  const rows = Object.keys(LIMITS).filter((name) => me[name]).map(row);
  return rows.length > 0 && table(["Limit", "Yours"], [...rows, [NAMES.max_priority, me.max_priority]]);
}

byId("account-dialog").addEventListener("close", () => update({ secret: null, editing: null }));

addView(({ me, account: { usage, keys, editing, secret, refusal, isBusy } }) => {
  if (!me) byId("account-dialog").close();
  show(byId("account-button"), me && (me.operator ? "Customers" : "Usage"));
  show(byId("account-refusal"), refusal);
  show(byId("new-secret"), secret && `The key of ${secret.label} is ${secret.key}. Copy it now: it is not shown again.`);
  show(byId("copy-secret"), secret && (secret.isCopied ? "Copied" : "Copy the key"));
  byId("key-editor").ariaBusy = String(isBusy);
  redraw(byId("limits"), [me, usage], () => [me && usage && limitsTable(me, usage)]);
  byId("keys-section").hidden = !me?.operator;
  redraw(byId("usage"), [usage, keys], () => [usage && usageTable(usage, [me, ...keys])]);
  redraw(byId("keys"), keys, () => [keys.length > 0 && keysTable(keys)]);
  redraw(byId("key-editor"), [me?.id, editing], () => editor(editing));
});

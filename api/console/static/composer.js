// The request: choosing a model, keeping its form, sending it, and filling it from a job.

import { call } from "./api.js";
import { arrange, byId, element, redraw, show } from "./dom.js";
import { hasFailed } from "./fleet.js";
import { buildForm, canEdit, canVary } from "./form.js";
import { followAddress, referenceTo, remember } from "./jobs.js";
import { addView, change, openJob, state } from "./state.js";
import { attemptKey, loadDraft, loadRequest, pack, saveDraft, saveRequest, settleAttempt } from "./storage.js";

const MODEL = "inkmill.model";

export async function listModels() {
  change({ models: (await call("GET", "v1/models")).data });
}

export async function chooseModel(id = localStorage.getItem(MODEL)) {
  const model = state.models.find((each) => each.id === id) ?? state.models[0];
  const draft = await loadDraft(model.id);
  const form = buildForm(model, () => state.form === form && changed());
  form.restore(draft);
  change({ model, form, undo: null, refusal: null });
  changed();
  localStorage.setItem(MODEL, model.id);
}

function changed() {
  saveDraft(state.model.id, state.form.save());
  if (state.refusal) change({ refusal: null });
}

/** Until an answer has come, sending the same form again cannot make a second job. */
export async function generate() {
  const { form, model, sending } = state;
  if (!form || sending) return;
  const request = pack(form.save());
  const headers = { "idempotency-key": attemptKey(model.id + request) };
  change({ sending: true });
  try {
    const job = await call("POST", "v1/jobs", { body: { model: model.id, input: form.input() }, headers });
    settleAttempt();
    saveRequest(job.id, request);
    remember(job, state.listings[0]);
    change({ undo: null });
    location.hash = job.id;
    followAddress();
  } catch (error) {
    if (error.isFinal) settleAttempt();
    throw error;
  } finally {
    change({ sending: false });
  }
}

async function switchTo(id) {
  if (id !== state.model.id) await chooseModel(id);
}

/** Fills the form that is in view. `from` is the model that was chosen before the button was pressed. */
function replaceForm(saved, from) {
  const before = { id: state.model.id, saved: state.form.save(), from };
  state.form.restore(saved);
  change({ undo: before });
  state.form.focus();
}

/** Swaps the two forms, so that a second press brings back whatever was entered in between. */
export async function undo() {
  const { id, saved, from } = state.undo;
  const current = state.model.id;
  await switchTo(id);
  replaceForm(saved, current);
  const redo = state.undo;
  await switchTo(from);
  change({ undo: redo });
}

/** The first of the `preferred` models that is able, or else any that is. One that failed to load comes last. */
function ableModel(isAble, preferred) {
  const able = state.models.filter(isAble).map(({ id }) => id);
  const ranked = [...preferred.filter((id) => able.includes(id)), ...able];
  return ranked.find((id) => !hasFailed(id)) ?? ranked[0];
}

export const editResult = () => startFrom(ableModel(canEdit, [state.model.id, openJob().model]), "editField");

/** The job's prompt was written for its own model, so that one is preferred. */
export function varyResult() {
  const { model, input } = openJob();
  return startFrom(ableModel(canVary, [model, state.model.id]), "startField", { prompt: input.prompt });
}

/**
 * Makes the open picture the only file in the form of the model `id`. What went into its job, such as its seed,
 * is dropped. The texts that have been entered since are kept, unless they were for a third model.
 */
async function startFrom(id, role, texts = {}) {
  const job = openJob();
  const link = `job:${job.id}/${state.variant ?? 0}`;
  const from = state.model.id;
  const entered = [id, job.model].includes(from) ? await enteredSince(job) : {};
  await switchTo(id);
  const { editField, [role]: field } = state.form;
  const needed = editField?.required ? { [editField.name]: [{ link }] } : {}; // as by a model that only edits
  replaceForm({ ...texts, ...entered, ...needed, [field.name]: [{ link }] }, from);
}

async function enteredSince(job) {
  const sent = (await loadRequest(job.id)) ?? state.form.fromInput(job.input).saved;
  const now = state.form.save();
  const unsent = state.form.fields.filter(({ name, media }) => !media && pack(now[name]) !== pack(sent[name]));
  return Object.fromEntries(unsent.map(({ name }) => [name, now[name]]).filter(([, value]) => value.length));
}

/** The form that made the job, if this browser sent it. Otherwise, as much as the job's input shows. */
export async function reuse() {
  const job = openJob();
  const { variant } = state;
  const from = state.model.id;
  if (!state.models.some(({ id }) => id === job.model)) throw new Error(`${job.model} is no longer served.`);
  await switchTo(job.model);
  const { form } = state;
  const derived = form.fromInput(job.input);
  const request = await loadRequest(job.id);
  const saved = request ?? derived.saved;
  if ("seed" in job.input && job.input.output !== "text") saved.seed = String(job.output[variant]?.seed ?? job.input.seed);
  if (variant !== null) saved.n = "";
  replaceForm(saved, from);
  if (request) return;
  // Clear the settings that had no effect. An edit that lacks its uploads would lose settings that it needs.
  if (derived.isWhole || job.input.output === "text") form.clear(await idleFields());
  if (!derived.isWhole) throw new Error("That job's files were uploaded from elsewhere. Add them again.");
}

// A job's input has every default filled in, even those that it did not use, such as a text answer's size.
async function idleFields() {
  const body = { model: state.model.id, input: state.form.input() };
  const { warnings } = await call("POST", "v1/jobs/check", { body });
  return warnings.map((warning) => warning.match(/^(?:input\.)?(\w+) has no effect/)?.[1]);
}

/** Takes the files, the output or the link that was dropped or pasted. */
export async function receiveFiles(event, transfer) {
  const control = state.form?.fileField(event.target)?.control;
  const url = event.type === "drop" && transfer.getData("text/uri-list").match(/^https?:\S+/m)?.[0];
  // Text that is copied from a document comes with a picture of itself, which is not what was meant.
  const isText = event.type === "paste" && transfer.types.includes("text/rtf");
  if (!control || isText || (transfer.files.length === 0 && !url)) return;
  event.preventDefault();
  const output = url && referenceTo(url);
  if (output || transfer.files.length === 0) control.add([{ link: output || url }]);
  else await control.addFiles([...transfer.files], event.type === "drop");
}

let shownRefusal = null;

addView(({ models, model, form, sending, refusal, undo }) => {
  const ids = models.map(({ id }) => id);
  redraw(byId("model"), ids, () => ids.map((id) => element("option", {}, id)));
  if (model) byId("model").value = model.id;
  arrange(byId("fields"), form?.nodes ?? []);
  byId("generate").ariaBusy = String(sending);
  byId("undo-notice").hidden = !undo;
  if (refusal === shownRefusal) return;
  shownRefusal = refusal;
  show(byId("refusal"), refusal && (form?.inItsWords(refusal.message) ?? refusal.message));
  if (refusal) byId("refusal").scrollIntoView({ block: "nearest" });
  form?.blame(refusal?.param);
});

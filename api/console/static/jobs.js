// Keeps `state.jobs` true to the service: the history's listings, and the job that the address names.

import { call, watch } from "./api.js";
import { byId, show } from "./dom.js";
import { change, hasEnded, openJob, sessionSignal, state } from "./state.js";
import { forgetRequest } from "./storage.js";

const PAGE = 24;
const LONG_PAGE = 100;
const MOST_NEW_JOBS = 500; // Past this many at once, the history starts again from the newest.
const WHOLE_CHECK_SECONDS = 30; // how often even the ended jobs are listed again, to find the deleted
const RENEW_SECONDS = 5;
const OPEN_SERVER = "operator"; // owns the jobs that were made with no key

const otherTabs = new BroadcastChannel("inkmill.deleted");
const renewedAt = new Map();
let watching = new AbortController();

/** An operator's history also has the jobs from before there were keys, or with `everyone`, every key's. */
export function startHistory(everyone = false) {
  const { id, operator } = state.me;
  const owners = everyone ? ["*"] : new Set([id, operator ? OPEN_SERVER : id]);
  change({ listings: [...owners].map((owner) => ({ owner, ids: new Set(), cursor: null, checkedAt: 0 })) });
}

export const refreshHistory = () => Promise.all(state.listings.map(refresh));

/** Lists from the newest job back to the oldest that may have changed. */
async function refresh(listing) {
  const known = [...listing.ids].map((id) => state.jobs.get(id));
  const checksAll = Date.now() - listing.checkedAt > 1000 * WHOLE_CHECK_SECONDS;
  const moments = (jobs) => jobs.map((job) => job.created_at).sort();
  const horizon = moments(known.filter((job) => checksAll || !hasEnded(job)))[0] ?? moments(known).at(-1);
  const isFirst = !listing.checkedAt;
  const listed = [];
  let cursor = null;
  let isFlooded = false;
  do {
    const page = await list(listing, cursor, cursor ? LONG_PAGE : PAGE);
    listed.push(...page.data);
    cursor = page.next;
    isFlooded = listed.filter((job) => !listing.ids.has(job.id)).length > MOST_NEW_JOBS;
  } while (cursor && !isFirst && !isFlooded && !(listed.at(-1)?.created_at <= horizon));

  const reached = cursor ? listed.at(-1)?.created_at : "";
  const present = new Set(listed.map((job) => job.id));
  for (const job of known.filter(({ id }) => !present.has(id))) {
    if (job.created_at > reached) forget(job.id);
    else if (isFlooded) listing.ids.delete(job.id);
  }
  if (isFlooded || !known.some((job) => job.created_at < reached)) listing.cursor = cursor;
  if (checksAll) listing.checkedAt = Date.now();
  for (const job of listed) remember(job, listing);
  change();
}

export async function loadOlder() {
  for (const listing of state.listings.filter(({ cursor }) => cursor)) {
    const page = await list(listing, listing.cursor, state.search ? 5 * LONG_PAGE : PAGE);
    listing.cursor = page.next;
    for (const job of page.data) remember(job, listing);
  }
  change();
}

function list({ owner }, cursor, limit) {
  const query = new URLSearchParams({ limit, ...(cursor && { cursor }), ...(owner !== state.me.id && { owner }) });
  return call("GET", `v1/jobs?${query}`);
}

/** Stores a job. Answers can arrive out of order, so one that is older than the stored job is dropped. */
export function remember(job, listing) {
  const known = state.jobs.get(job.id);
  const isSameRun = known?.status === "running" && job.status === "running" && known.attempts === job.attempts;
  const length = ({ text }) => text?.length ?? 0;
  const isBehind = isSameRun && (job.progress.step < known.progress.step || length(job) < length(known));
  if (!isBehind && !(known && hasEnded(known) && !hasEnded(job))) state.jobs.set(job.id, job);
  listing?.ids.add(job.id);
  change();
}

function forget(id) {
  state.jobs.delete(id);
  for (const { ids } of state.listings) ids.delete(id);
  if (id === state.openId) {
    history.replaceState(null, "", location.pathname);
    followAddress();
  }
  change();
}

async function reread(id) {
  try {
    remember(await call("GET", `v1/jobs/${encodeURIComponent(id)}`));
  } catch (error) {
    if (error.status !== 404) throw error;
    if (!state.jobs.has(id) && id === state.openId) change({ refusal: error });
    forget(id);
  }
}

/** For a picture that failed to load. Most likely its link has lapsed, and reading the job signs a new one. */
export function renewLinks(id) {
  if (Date.now() - renewedAt.get(id) < 1000 * RENEW_SECONDS) return;
  renewedAt.set(id, Date.now());
  reread(id).catch(() => {}); // Polling reports an outage.
}

/** Polled beside the event stream, which may stall, and which ends with the job. */
export async function refreshOpenJob() {
  if (state.openId) await reread(state.openId);
  const job = openJob();
  const group = job?.group ? await call("GET", groupPath(job.group, job.owner)).catch(noneIfMissing) : null;
  if (job?.id === state.openId) change({ group });
}

const groupPath = (name, owner, action = "") => `v1/groups/${encodeURIComponent(name)}${action}?owner=${owner}`;

function noneIfMissing(error) {
  if (error.status !== 404) throw error;
  return null;
}

/** Opens what the address names: `#JOB`, or `#JOB/INDEX` with one of its outputs picked. */
export function followAddress() {
  const [, id, variant] = location.hash.match(/^#([^/]+)(?:\/(\d+))?$/) ?? [];
  change({ variant: variant ? Number(variant) : null });
  if ((id ?? null) === state.openId) return;
  watching.abort();
  watching = new AbortController();
  change({ openId: id ?? null, previews: [], group: null });
  if (!id) return;
  const signal = AbortSignal.any([watching.signal, sessionSignal()]);
  refreshOpenJob().catch(() => {});
  if (!openJob() || !hasEnded(openJob())) watch(encodeURIComponent(id), signal, hear);
}

function hear(name, data) {
  const job = openJob();
  if (name === "done") remember(data);
  if (name === "preview") change({ previews: Object.assign([...state.previews], { [data.index]: data }) });
  if (!job || hasEnded(job)) return;
  if (name === "text") state.jobs.set(job.id, { ...job, text: data.text });
  if (name === "progress" && !hasEnded(data)) state.jobs.set(job.id, { ...job, ...data });
  change();
}

export function pickVariant(index) {
  history.replaceState(null, "", `#${state.openId}/${index}`);
  followAddress();
}

export async function cancel() {
  remember(await call("POST", `v1/jobs/${state.openId}/cancel`));
}

/** It is closed first, so that a batch which is still submitting stops too. */
export async function cancelGroup() {
  const { name, owner } = state.group;
  if (!confirm(`Cancel every job of ${name} that has not ended, and let no more join?`)) return;
  await call("POST", groupPath(name, owner, "/close"));
  await call("POST", groupPath(name, owner, "/cancel"));
  await refreshOpenJob();
}

/** A file at a destination may be in use elsewhere, so it goes only if the user says so. */
export async function erase() {
  const { id, owner, destination, output } = openJob();
  const kept = destination ? output.map(({ key }) => key.slice(key.indexOf(`/${owner}/`) + owner.length + 2)).join(", ") : "";
  const dialog = byId("delete-dialog");
  show(byId("delete-hint"), kept ? "Its own files go with it, but not those at its destination." : "Its files go with it.");
  show(byId("delete-destinations").lastChild, kept && `Also delete ${kept}`);
  byId("delete-destinations").hidden = !kept;
  byId("with-destinations").checked = false;
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  show(byId("delete-destinations").lastChild, null);
  if (dialog.returnValue !== "delete") return;
  await call("DELETE", `v1/jobs/${id}?destinations=${byId("with-destinations").checked}`);
  forget(id);
  forgetRequest(id);
  otherTabs.postMessage(id);
}

/** `job:ID/INDEX`, if `url` is a job's address on this page or the link of an output that it shows. */
export function referenceTo(url) {
  const [address, fragment = ""] = url.split("#");
  const [id, variant = 0] = fragment.split("/");
  if (state.jobs.has(id)) return `job:${id}/${variant}`;
  for (const job of state.jobs.values()) {
    const index = job.output.findIndex((output) => output.url?.split("?")[0] === address.split("?")[0]);
    if (index >= 0) return `job:${job.id}/${index}`;
  }
  return null;
}

otherTabs.onmessage = ({ data }) => forget(data);

// Draws the open job: its place in the queue, its text, sound or picture as it forms, and then its outputs.

import { fetchFile } from "./api.js";
import { arrange, byId, duration, element, plural, redraw, show } from "./dom.js";
import { canEdit, canVary } from "./form.js";
import { pickVariant, renewLinks } from "./jobs.js";
import { followSpeech, handOver, toggleSpeech } from "./speech.js";
import { addView, hasEnded, openJob, state } from "./state.js";

let shown = { id: null, parts: new Map(), phase: null }; // The parts are the stage's elements, by name.

addView(({ openId, models, model, form, variant, previews, group }) => {
  const job = openJob();
  if (shown.id !== openId) shown = { id: openId, parts: new Map(), phase: null };
  const isPlaying = followSpeech(job);
  byId("caption").hidden = !job;
  byId("progress").hidden = !job || hasEnded(job);
  drawGroup(group);
  drawNotices(job, form);
  if (!job) {
    for (const id of ["written-text", "caption-prompt", "caption-state"]) show(byId(id), null);
    byId("written").hidden = true;
    byId("download").removeAttribute("href");
    return occupy([openId ? placard("Loading") : welcome(model)]);
  }
  const isWhole = job.output.length > 0 && job.output.every((output) => output.url);
  const chosen = job.output[variant] ? variant : 0;
  const isForming = job.status === "running" && previews.length > 0;
  const isReading = job.text && (job.input.output === "text" || (job.status === "running" && !isForming));
  const [first] = job.output;
  if (isReading) occupy([words(job.text)]);
  else if (isWhole && first.width) occupy(job.output.map((output, index) => outputTile(job, index, chosen)));
  else if (isWhole && first.content_type.startsWith("audio/")) occupy([player(job)]);
  else if (isForming) occupy(formingTiles(job, previews));
  else if (isPlaying !== null && !hasEnded(job)) occupy([livePlayer(isPlaying)]);
  else occupy([placard(job.status === "succeeded" && !isWhole ? "These files have expired" : stateOf(job))]);

  const aside = isReading ? first?.reasoning : (job.text?.trim() ?? job.revised_prompt);
  byId("written").hidden = !aside;
  show(byId("written-title"), titleOf(aside, job));
  show(byId("written-text"), aside);
  Object.assign(byId("progress"), { max: job.progress.steps, value: job.progress.step });
  show(byId("caption-prompt"), job.input.prompt);
  show(byId("caption-state"), isWhole ? factsOf(job, job.output[chosen]) : stateOf(job) + timeLeft(job));
  byId("cancel").hidden = hasEnded(job);
  byId("delete").hidden = byId("reuse").hidden = !hasEnded(job);
  byId("edit").hidden = !(isWhole && first.width && form && models.some(canEdit));
  byId("vary").hidden = !(isWhole && first.width && form && models.some(canVary));
  byId("captions").hidden = !(isWhole && first.sentences);
  byId("download").hidden = !isWhole;
  if (isWhole) byId("download").href = job.output[chosen].url;

  keepInView(hasEnded(job) ? "ended" : isForming ? "forming" : "waiting");
});

/**
 * On a phone the stage lies below the form, and grows with the first preview and when the job ends.
 * It is scrolled into view each time, unless the user has scrolled away from it.
 */
function keepInView(phase) {
  const { top, bottom } = byId("stage").getBoundingClientRect();
  const isWatched = top < innerHeight && bottom > 0;
  if (shown.phase === null || (shown.phase !== phase && isWatched)) byId("result").scrollIntoView({ block: "nearest" });
  shown.phase = phase;
}

export function stateOf(job) {
  if (job.status === "running" && job.waiting_for_model) return "Waiting for its model";
  if (job.status === "running" && (job.input.output === "text" || (job.text && !job.progress.step))) return "Writing";
  if (job.status === "running" && job.progress.steps <= 1) return "Running";
  if (job.status === "running") return `Step ${job.progress.step} of ${job.progress.steps}`;
  if (job.status !== "queued") return job.status[0].toUpperCase() + job.status.slice(1);
  if (job.waiting_for_jobs?.length) return "Waiting for an earlier job";
  if (job.model_not_loaded) return "Waiting: its model failed to load";
  if (job.waiting_for_worker) return "Waiting for a worker";
  return job.queue_position ? `${plural(job.queue_position, "job")} ahead` : "Next in line";
}

/** Points an img or audio at an output. Each read signs a new link, which is needed only if the last failed. */
export function showOutput(media, job, { url, sha256 }) {
  const { dataset } = media;
  if (dataset.sha256 === sha256 && (!dataset.failed || dataset.failed === url)) return;
  Object.assign(dataset, { sha256, failed: "" });
  media.onerror = () => {
    dataset.failed = url;
    renewLinks(job.id);
  };
  media.src = url;
}

/** Through the API, because a browser opens a link to another origin, such as S3's, and does not save it. */
export function download() {
  const job = openJob();
  const index = job.output[state.variant] ? state.variant : 0;
  const { seed, key } = job.output[index];
  return save(`v1/jobs/${job.id}/outputs/${index}`, `${seed}.${key.split(".").pop()}`);
}

export const downloadCaptions = () => save(`v1/jobs/${state.openId}/captions`, `${openJob().output[0].seed}.vtt`);

async function save(path, name) {
  const href = URL.createObjectURL(await fetchFile(path));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function titleOf(written, job) {
  if (written === job.revised_prompt) return "Revised prompt";
  return job.input.bot_task?.startsWith("think") ? "The model's reasoning" : "What the model wrote";
}

const timeLeft = (job) => (job.eta_seconds >= 1 ? ` · about ${duration(Math.round(job.eta_seconds))} left` : "");

const maskOf = ({ mask }) => `${mask.mode} mask, ${Number((100 * mask.share).toPrecision(2))}% of it`;

function factsOf(job, { width, height, seed, bytes, completion_tokens: tokens, finish_reason: reason }) {
  const facts = width
    ? [`${width} × ${height}`, `seed ${seed}`, plural(job.progress.steps, "step"), job.mask && maskOf(job)]
    : [tokens ? plural(tokens, "token") : `${Math.ceil(bytes / 1000)} kB`, reason === "length" && "cut off"];
  return [...facts, duration(job.timings.total_seconds ?? 0)].filter(Boolean).join(" · ");
}

function drawNotices(job, form) {
  const worded = (message) => message && (form?.inItsWords(message, false) ?? message);
  const error = worded(job?.error?.message);
  const warnings = (job?.warnings ?? []).map(worded);
  redraw(byId("notices"), [error, warnings], () => [
    error && element("p", { class: "notice bad", role: "alert" }, error),
    ...warnings.map((warning) => element("p", { class: "notice" }, warning)),
  ]);
}

function drawGroup(group) {
  byId("group").hidden = !group;
  if (!group) return show(byId("group-state"), null);
  const counts = Object.entries(group.counts).filter(([, count]) => count > 0);
  const sum = (some) => some.reduce((total, [, count]) => total + count, 0);
  const ended = sum(counts.filter(([status]) => hasEnded({ status })));
  const detail = counts.map(([status, count]) => `${count} ${status}`).join(", ");
  show(byId("group-state"), `Group ${group.name}: ${ended} of ${sum(counts)} ended (${detail})${group.closed ? "" : ", and more may join"}`);
  Object.assign(byId("group-progress"), { max: sum(counts) || 1, value: ended });
  byId("cancel-group").hidden = group.ended;
}

function part(name, make) {
  if (!shown.parts.has(name)) shown.parts.set(name, make());
  return shown.parts.get(name);
}

function occupy(nodes) {
  const columns = Math.ceil(Math.sqrt(nodes.length));
  byId("stage").style.setProperty("--columns", columns);
  byId("stage").style.setProperty("--rows", Math.ceil(nodes.length / columns));
  arrange(byId("stage"), nodes);
}

function welcome(model) {
  const speaks = model?.input_schema.properties.output?.default === "audio";
  return placard(speaks ? "Write something, and hear it spoken" : "Describe a picture, and watch it form", model?.description);
}

function placard(title, text) {
  const icon = () => element("img", { src: "console/icon.svg", alt: "" });
  const node = part("placard", () => element("div", { class: "placard" }, icon(), element("h2"), element("p")));
  show(node.children[1], title);
  show(node.children[2], text);
  return node;
}

function words(text) {
  const node = part("words", () => element("p", { id: "words", class: "words", dir: "auto", tabindex: 0 }));
  const follows = node.textContent !== "" && node.scrollHeight - node.scrollTop - node.clientHeight < 20;
  show(node, text);
  if (follows) node.scrollTop = node.scrollHeight;
  return node;
}

function livePlayer(isPlaying) {
  const make = () => element("div", { class: "placard" }, element("h2"), element("button", { onclick: toggleSpeech }));
  const node = part("live", make);
  show(node.firstChild, isPlaying ? "Playing as it is made" : "It can be heard as it is made");
  show(node.lastChild, isPlaying ? "Pause" : "Listen");
  return node;
}

function player(job) {
  const [output] = job.output;
  const onloadedmetadata = ({ target }) => handOver(target);
  const node = part("sound", () => element("audio", { id: "sound", controls: true, onloadedmetadata }));
  if (!node.canPlayType(output.content_type)) return placard("This browser cannot play it", "Download it instead.");
  showOutput(node, job, output);
  return node;
}

function tile(index, { width, height }, description, isForming) {
  const attributes = { class: "tile", onclick: () => pickVariant(index) };
  const make = () => element("button", attributes, element("img", { class: "checkered" }));
  const node = part(`tile ${index}`, make);
  node.classList.toggle("forming", isForming);
  node.style.setProperty("--ratio", width / height);
  node.firstChild.alt = description;
  return node;
}

function outputTile(job, index, chosen) {
  const output = job.output[index];
  const place = job.output.length > 1 ? `Variant ${index + 1} of ${job.output.length}, seed ${output.seed}: ` : "";
  const node = tile(index, output, place + (job.input.prompt ?? ""), false);
  node.ariaPressed = String(index === chosen);
  showOutput(node.firstChild, job, output);
  return node;
}

/** A tile for each variant. Large ones are drawn one after another, so some may not have begun. */
function formingTiles(job, previews) {
  const waiting = (index) => tile(index, previews.find(Boolean), `Variant ${index + 1} has not begun`, true);
  return Array.from({ length: job.input.n ?? 1 }, (_, index) => (previews[index] ? previewTile(previews[index]) : waiting(index)));
}

function previewTile(preview) {
  const node = tile(preview.index, preview, `Preview ${preview.index + 1} at step ${preview.step}`, true);
  if (node.firstChild.src !== preview.url) node.firstChild.src = preview.url;
  return node;
}

// Draws the history: the listed jobs by day, newest first. Tiles are kept, so that focus and pictures stay.

import { labelOf } from "./account.js";
import { arrange, byId, element, show } from "./dom.js";
import { showOutput, stateOf } from "./stage.js";
import { addView } from "./state.js";

const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
let items = new Map(); // by a job's id, or a day's name

addView(({ me, jobs, listings, search, openId }) => {
  const listed = [...new Set(listings.flatMap(({ ids }) => [...ids]))].map((id) => jobs.get(id));
  const found = listed.filter((job) => matches(job, search)).sort((one, other) => (one.created_at < other.created_at ? 1 : -1));
  const shown = new Map();
  for (const job of found) {
    const tile = items.get(job.id) ?? newTile(job);
    if (!shown.has(tile.day)) shown.set(tile.day, items.get(tile.day) ?? newHeading(tile.day));
    shown.set(job.id, tile);
    const owner = listings[0].owner === "*" && (labelOf(job.owner) ?? me.label);
    if (tile.job !== job || tile.owner !== owner) fill(tile, job, owner);
    tile.link.ariaCurrent = String(job.id === openId);
  }
  items = shown;
  arrange(byId("jobs"), [...shown.values()].map(({ item }) => item));

  const hasOlder = listings.some(({ cursor }) => cursor);
  if (!hasOlder && document.activeElement === byId("older")) byId("jobs").lastElementChild?.firstChild.focus();
  show(byId("older"), hasOlder && (search ? "Search older" : "Show older"));
  show(byId("no-jobs"), found.length === 0 && (search ? "No job here matches." : "Your results will be kept here."));
  if (byId("search").value !== search) byId("search").value = search;
  byId("everyone").parentNode.hidden = !me?.operator;
  byId("everyone").checked = listings[0]?.owner === "*";
});

function matches(job, search) {
  if (!search) return true;
  const text = [job.input.prompt, job.id, job.status, job.model, job.group, labelOf(job.owner)].join(" ").toLowerCase();
  return search.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

const newHeading = (day) => ({ item: element("li", { class: "day" }, element("h3", {}, day)) });

function newTile(job) {
  const link = element("a", { href: `#${job.id}` });
  const picture = element("img", { loading: "lazy", alt: "", class: "checkered" });
  return { item: element("li", {}, link), link, picture, day: DAY.format(new Date(job.created_at)) };
}

function fill(tile, job, owner) {
  const { link, picture } = tile;
  const [output] = job.output;
  const isPicture = output?.width && output.url;
  Object.assign(tile, { job, owner });
  link.ariaLabel = `${job.input.prompt || "No prompt"} (${job.status}${owner ? `, by ${owner}` : ""})`;
  link.title = `${link.ariaLabel}\n${TIME.format(new Date(job.created_at))}`;
  link.dataset.status = job.status;
  if (isPicture) showOutput(picture, job, output);
  const face = isPicture ? picture : element("span", {}, output ? gist(job, output) : stateOf(job));
  const badges = [job.output.length > 1 && element("b", {}, job.output.length), owner && element("small", {}, owner)];
  arrange(link, [face, ...badges.filter(Boolean)]);
}

function gist(job, output) {
  if (!output.url) return "Expired";
  return output.content_type.startsWith("audio/") ? `♪ ${job.input.prompt ?? ""}`.slice(0, 60) : job.text?.slice(0, 60);
}

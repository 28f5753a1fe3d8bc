// The queue and the workers: a line in the header, and tables in a dialog. It also reports outages.

import { call } from "./api.js";
import { byId, duration, element, plural, redraw, show, table } from "./dom.js";
import { addView, change } from "./state.js";

/** Returns the names of the models. */
export async function refreshFleet() {
  const fleet = await call("GET", "v1/fleet");
  change({ fleet });
  return Object.keys(fleet.models);
}

function summary({ lockedOut, fleet }, outage) {
  if (lockedOut) return ["waiting", "Needs a key"];
  if (outage) return ["down", "Not connected"];
  if (!fleet) return ["", "Connecting"];
  const total = (name) => Object.values(fleet.models).reduce((sum, load) => sum + load[name], 0);
  const counts = ["running", "queued"].filter(total).map((name) => `${total(name)} ${name}`);
  const words = [plural(total("ready_workers"), "worker"), ...(counts.length ? counts : ["idle"])];
  return [total("ready_workers") > 0 ? "good" : "waiting", words.join(" · ")];
}

const weights = ({ switch_seconds: seconds }) => (seconds ? `away, back in ${duration(seconds)}` : "resident");

function tables({ workers, models }) {
  const load = ([name, it]) => [name, it.queued, it.running, duration(it.backlog_seconds), it.desired_workers];
  const worker = (it) => [it.id, it.model, it.state, it.device, it.precision, weights(it), it.jobs];
  return [
    table(["Model", "Queued", "Running", "Backlog", "Workers wanted"], Object.entries(models).map(load)),
    workers.length > 0
      ? table(["Worker", "Model", "State", "Device", "Precision", "Weights", "Jobs"], workers.map(worker))
      : element("p", { class: "notice" }, "No worker is running. Jobs wait until one starts."),
  ];
}

addView((state) => {
  const outage = Object.values(state.outages).find(Boolean);
  const [health, words] = summary(state, outage);
  byId("fleet-button").dataset.health = health;
  show(byId("fleet-button"), words);
  show(byId("outage"), outage && `${outage} What you see may be out of date. The page keeps trying.`);
  const fleet = outage ? null : state.fleet;
  redraw(byId("fleet"), [fleet, words], () => (fleet ? tables(fleet) : [element("p", { class: "notice" }, words)]));
});

// The queue and the workers: a line in the header, and tables in a dialog. It also reports outages.

import { call } from "./api.js";
import { byId, duration, element, plural, redraw, show, table } from "./dom.js";
import { addView, change, state } from "./state.js";

/** Returns the names of the models that are served. The fleet also lists one that only has jobs left waiting. */
export async function refreshFleet() {
  const fleet = await call("GET", "v1/fleet");
  change({ fleet });
  const isServed = ([, load]) => load.queued === 0 || load.ready_workers > 0;
  return Object.entries(fleet.models).filter(isServed).map(([name]) => name);
}

const isFailed = (worker) => worker.state === "failed";

/** Whether every worker of that model has failed to load it. */
export function hasFailed(name) {
  const workers = state.fleet?.workers.filter(({ model }) => model === name) ?? [];
  return workers.length > 0 && workers.every(isFailed);
}

function summary({ lockedOut, fleet }, outage) {
  if (lockedOut) return ["waiting", "Needs a key"];
  if (outage) return ["down", "Not connected"];
  if (!fleet) return ["", "Connecting"];
  const loads = Object.values(fleet.models);
  const total = (name) => loads.reduce((sum, load) => sum + load[name], 0);
  const counts = ["running", "queued"].filter(total).map((name) => `${total(name)} ${name}`);
  // One process reports a worker for each of its models, so several models' workers cannot be added up.
  const ready = loads.filter((load) => load.ready_workers > 0).length;
  const capacity = ready > 1 ? `${ready} models ready` : plural(total("ready_workers"), "worker");
  const failed = [...new Set(fleet.workers.filter(isFailed).map(({ model }) => model))];
  const words = [capacity, ...(counts.length ? counts : ["idle"])];
  if (failed.length > 0) words.push(`${failed.join(", ")} failed to load`);
  return [ready > 0 && failed.length === 0 ? "good" : "waiting", words.join(" · ")];
}

function weights(worker) {
  if (isFailed(worker) || worker.state === "loading") return null;
  if (worker.resident) return "resident";
  return worker.switch_seconds ? `away, back in ${duration(worker.switch_seconds)}` : "away";
}

function tables({ workers, models }) {
  const wanted = (it) => (it.counted_with ? `with ${it.counted_with}` : it.desired_workers);
  const load = ([name, it]) => [name, it.queued, it.running, duration(it.backlog_seconds), wanted(it)];
  const worker = (it) => [it.id, it.model, it.state, it.device, it.precision, weights(it), it.jobs];
  const fault = (it) => element("p", { class: "notice bad" }, `${it.model} failed to load: ${it.fault}`);
  return [
    table(["Model", "Queued", "Running", "Backlog", "Workers wanted"], Object.entries(models).map(load)),
    workers.length > 0
      ? table(["Worker", "Model", "State", "Device", "Precision", "Weights", "Jobs"], workers.map(worker))
      : element("p", { class: "notice" }, "No worker is running. Jobs wait until one starts."),
    ...workers.filter((it) => it.fault).map(fault), // Only an operator is told the cause.
  ];
}

addView(() => {
  const outage = Object.values(state.outages).find(Boolean);
  const [health, words] = summary(state, outage);
  byId("fleet-button").dataset.health = health;
  show(byId("fleet-button"), words);
  show(byId("outage"), outage && `${outage} What you see may be out of date. The page keeps trying.`);
  const fleet = outage ? null : state.fleet;
  redraw(byId("fleet"), [fleet, words], () => (fleet ? tables(fleet) : [element("p", { class: "notice" }, words)]));
});

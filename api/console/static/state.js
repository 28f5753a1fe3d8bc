// The one owner of what the page knows. Actions call `change`, and each view then redraws from `state`.
// It all belongs to one signed-in key: `restart` empties it, and aborts that key's requests, so that no late
// answer can reach the next key's page.

const empty = () => ({
  key: "",
  me: null, // the answer of GET /v1/me, once the key has been accepted
  lockedOut: false,
  keyRefusal: null,
  models: [],
  model: null,
  form: null,
  sending: false,
  refusal: null, // the last action's error
  undo: null, // the form and the chosen model as they were before a button replaced them
  jobs: new Map(), // by id
  listings: [], // what the history shows, each {owner, ids, cursor}
  search: "",
  openId: null, // the job on the stage
  variant: null, // the output that was picked
  previews: [],
  group: null, // the open job's
  fleet: null,
  account: { usage: null, keys: [], editing: null, secret: null, refusal: null, isBusy: false },
  library: { voices: [], loras: [], notice: null, isBusy: false },
  outages: {}, // why each thing that is polled is out of date
});

export const state = empty();
const views = [];
let session = new AbortController();
let isDrawn = true;

export const addView = (draw) => views.push(draw);
export const openJob = () => state.jobs.get(state.openId);
export const hasEnded = (job) => job.status !== "queued" && job.status !== "running";

export function change(changes = {}) {
  Object.assign(state, changes);
  if (!isDrawn) return;
  isDrawn = false;
  queueMicrotask(() => {
    isDrawn = true;
    for (const draw of views) draw(state);
  });
}

export function restart(changes) {
  session.abort();
  session = new AbortController();
  change({ ...empty(), ...changes });
}

/** Aborts at the next `restart`. */
export const sessionSignal = () => session.signal;

/** `promise`'s result, unless another key has signed in meanwhile. Then it throws an AbortError. */
export async function inSession(promise) {
  const { signal } = session;
  try {
    return await promise;
  } finally {
    signal.throwIfAborted();
  }
}

// The dialog of what a key keeps on the service: its voices and its LoRAs.

import { call } from "./api.js";
import { chooseModel, listModels } from "./composer.js";
import { byId, element, redraw, show, table } from "./dom.js";
import { addView, change, state } from "./state.js";

const KINDS = {
  voices: {
    path: "v1/audio/voices",
    isOffered: (model) => model.clones,
    items: (answer) => answer.uploaded_voices,
    add(form) {
      const body = new FormData(form);
      return call("POST", this.path, { body });
    },
  },
  loras: {
    path: "v1/loras",
    isOffered: (model) => model.loras,
    items: (answer) => answer.data,
    add({ elements: { name, file } }) {
      return call("PUT", `${this.path}/${encodeURIComponent(name.value.trim())}`, { body: file.files[0] });
    },
  },
};

const offered = (models) => Object.keys(KINDS).filter((kind) => models.some(KINDS[kind].isOffered));
const update = (changes) => change({ library: { ...state.library, ...changes } });

/** Does `action`, if there is one, and then reads the lists again, with the form's menus. */
async function refresh(action) {
  if (action && state.library.isBusy) return;
  update({ notice: null, ...(action && { isBusy: true }) });
  try {
    const answer = await action?.();
    update({ notice: answer?.warnings?.join(" ") });
    for (const kind of offered(state.models)) update({ [kind]: KINDS[kind].items(await call("GET", KINDS[kind].path)) });
    if (action) await listModels().then(() => chooseModel(state.model.id));
  } catch (error) {
    if (error.name !== "AbortError") update({ notice: error.message.replace("audio_sample", "The recording") });
  }
  if (action) update({ isBusy: false });
}

export function openLibrary() {
  byId("library-dialog").showModal();
  return refresh();
}

export function addToLibrary({ target: form }) {
  return refresh(async () => {
    const answer = await KINDS[form.dataset.kind].add(form);
    form.reset();
    return answer;
  });
}

function listing(kind, items) {
  const row = ({ id, name, bytes }) => {
    const erase = () => call("DELETE", `${KINDS[kind].path}/${encodeURIComponent(id ?? name)}`);
    const onclick = () => {
      if (!confirm(`Delete ${name}? This cannot be undone.`)) return;
      byId(`${kind}-section`).querySelector("input").focus(); // This button is about to go.
      refresh(erase);
    };
    const button = element("button", { class: "quiet", "aria-label": `Delete ${name}`, onclick }, "Delete");
    return [name, `${Math.ceil(bytes / 1000).toLocaleString()} kB`, button];
  };
  return items.length > 0 && table(["Name", "Size", ""], items.map(row));
}

addView(({ me, models, library }) => {
  const kinds = offered(models);
  byId("library-button").hidden = kinds.length === 0;
  byId("library-dialog").ariaBusy = String(library.isBusy);
  show(byId("library-notice"), library.notice);
  if (!me) byId("library-dialog").close();
  for (const kind of Object.keys(KINDS)) {
    byId(`${kind}-section`).hidden = !kinds.includes(kind);
    redraw(byId(kind), library[kind], () => [listing(kind, library[kind])]);
  }
});

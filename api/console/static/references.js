// The control for a field that holds files. Each item has a `link`. An upload also has its `name`, and
// `isOnDisk` unless it was pasted or painted.

import { call } from "./api.js";
import { arrange, element, show } from "./dom.js";
import { inSession } from "./state.js";

/** `inspect(item)` resolves to what the service finds wrong with a file, if anything. */
export function referencesControl(field, changed, inspect, invitation = "Drop, paste or choose a file") {
  const limit = field.type === "array" ? (field.maxItems ?? Infinity) : 1;
  const isSound = field.media.startsWith("audio/");
  const tiles = new WeakMap();
  const faults = new WeakMap();
  let items = [];
  let isOverfull = false;

  const list = element("ul", { class: "references" });
  const notice = element("p", { class: "notice bad", role: "alert", hidden: true });
  const picker = element("input", {
    type: "file",
    hidden: true,
    multiple: limit > 1,
    accept: field.media === "image/*" ? "image/*,.heic,.heif,.avif" : field.media,
    onchange: () => addFiles([...picker.files], true).catch((error) => show(notice, error.message)),
  });
  const button = element(
    "button",
    { id: field.id, type: "button", class: "dropzone", onclick: () => picker.click() },
    invitation,
  );

  function set(next) {
    items = (next ?? []).slice(0, limit);
    isOverfull = (next ?? []).length > limit;
    draw();
    changed();
  }

  function draw() {
    for (const item of items) {
      if (!tiles.has(item)) tiles.set(item, tile(item));
      tiles.get(item).classList.toggle("refused", Boolean(faults.get(item)));
    }
    arrange(list, items.map((item) => tiles.get(item)));
    const problems = [...items.map((item) => faults.get(item)), isOverfull && `It takes at most ${limit}.`];
    show(notice, problems.filter(Boolean).join(" "));
  }

  function tile(item) {
    const name = item.name ?? item.link;
    // The service reads more formats than a browser shows, such as HEIC, so only it can judge the file.
    const onerror = async () => {
      media.replaceWith(element("span", {}, name));
      if (item.name) faults.set(item, await inspect(item));
      draw();
    };
    const media = isSound
      ? element("audio", { controls: true, "aria-label": name, onerror })
      : element("img", { alt: "", class: "checkered", onerror });
    viewable(item.link).then((url) => (media.src = url), onerror);
    const remove = () => {
      set(items.filter((other) => other !== item));
      button.focus();
    };
    const cross = element("button", { type: "button", "aria-label": `Remove ${name}`, onclick: remove }, "×");
    return element("li", { title: name, class: isSound && "sound" }, media, cross);
  }

  const add = (added) => set(limit === 1 ? added : [...items, ...added]);

  async function addFiles(files, isOnDisk) {
    const links = await inSession(Promise.all(files.map(dataUrl)));
    add(files.map(({ name }, place) => ({ link: links[place], name, isOnDisk })));
    picker.value = "";
  }

  return {
    node: element("div", {}, list, button, picker, notice),
    add,
    addFiles,
    save: () => items,
    restore: set,
    value(link = (item) => item.link) {
      if (items.length === 0) return undefined;
      return field.type === "array" ? items.map(link) : link(items[0]);
    },
  };
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

export async function viewable(link) {
  if (link.startsWith("data:")) return link;
  const [, id, index] = link.match(/^job:(\w+)(?:\/(\d+))?$/); // a URL is shown by name, and never fetched
  return (await call("GET", `v1/jobs/${id}`)).output[index ?? 0].url;
}

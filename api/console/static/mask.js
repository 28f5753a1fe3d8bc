// The control for a field that marks part of another field's first picture. It is painted, or given as a file.

import { call } from "./api.js";
import { element, show } from "./dom.js";
import { paintMask } from "./painter.js";
import { referencesControl, viewable } from "./references.js";

const NAME = "mask.png";

/** A picture as a job reads it. A browser ignores a WebP's turn, for one, and cannot show a HEIC. */
async function upright(link) {
  if (!link.startsWith("data:")) return viewable(link);
  return (await call("POST", "console/upright", { body: { link } })).link;
}

export function maskControl(field, changed, inspect) {
  let subject; // the link of the picture that it marks
  let painting = null; // the painter's states, which outlast its dialog so that closing it loses no stroke
  const saver = element("a", { class: "button quiet", download: NAME }, "Save");
  const fault = element("p", { class: "notice", role: "alert", hidden: true });
  const file = referencesControl(field, update, inspect, "Choose a file");

  function update() {
    const [item] = file.save();
    if (item?.strokes !== painting?.at(-1)) painting = null;
    saver.hidden = !item?.strokes;
    saver.href = item?.strokes ? item.link : "";
    field.row.hidden = !subject && !item;
    show(fault, null);
    changed();
  }

  async function paint() {
    try {
      painting ??= [file.save()[0]?.strokes ?? []];
      const painted = await paintMask(await upright(subject), painting);
      if (painted) file.add([{ ...painted, name: NAME }]);
    } catch {
      show(fault, "The first picture cannot be shown here. Choose a file that is white where it may change.");
    }
  }

  const painter = element("button", { type: "button", class: "tinted", onclick: paint }, "Paint a mask");
  file.node.className = "mask";
  file.node.firstChild.after(painter);
  file.node.append(saver, fault);

  return {
    ...file,
    /** A mask belongs to one picture, and goes when that does. */
    follow(link) {
      if (link === subject) return;
      subject = link;
      painting = null;
      file.restore();
    },
  };
}

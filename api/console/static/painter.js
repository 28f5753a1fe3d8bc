// The dialog in which a mask is painted over a picture, with a mouse, a pen or a finger.
// A stroke is {erases, size, points}, in fractions of the picture's width, so it can be drawn at any scale.

import { byId, element } from "./dom.js";
import { addView } from "./state.js";

const VIEW_PIXELS = 1_500_000;
const MASK_PIXELS = 16_000_000; // phones make no larger canvas, and the service scales a mask to fit
const INK = "#ff2d8a";

const dialog = byId("painter");
const picture = byId("painter-picture");
const canvas = byId("painter-canvas");
let states = [[]]; // the strokes after each change, the last being the present ones
let pointer = null;

const strokes = () => states.at(-1);

/**
 * Resolves to {link, strokes} once the mask is kept, or to null. Rejects if `url` cannot be shown.
 * Every change is added to `painting`, a list of states, however the dialog is closed.
 */
export async function paintMask(url, painting) {
  picture.src = url;
  await picture.decode();
  Object.assign(canvas, sizeWithin(VIEW_PIXELS));
  dialog.style.setProperty("--ratio", canvas.width / canvas.height);
  states = painting;
  refresh();
  byId("painter-erase").checked = false;
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue === "keep" ? { link: asMask(), strokes: strokes() } : null;
}

function sizeWithin(pixels) {
  const { naturalWidth, naturalHeight } = picture;
  const scale = Math.min(1, Math.sqrt(pixels / (naturalWidth * naturalHeight)));
  return { width: Math.ceil(naturalWidth * scale), height: Math.ceil(naturalHeight * scale) };
}

// White on opaque black, which the service can read in only one way.
function asMask() {
  const context = draw(element("canvas", sizeWithin(MASK_PIXELS)), "#fff");
  context.globalCompositeOperation = "destination-over";
  context.fillStyle = "#000";
  context.fillRect(0, 0, context.canvas.width, context.canvas.height);
  return context.canvas.toDataURL("image/png");
}

function draw(target, colour) {
  const context = target.getContext("2d");
  const { width, height } = target;
  context.clearRect(0, 0, width, height);
  Object.assign(context, { strokeStyle: colour, lineCap: "round", lineJoin: "round" });
  for (const { erases, size, points } of strokes()) {
    context.globalCompositeOperation = erases ? "destination-out" : "source-over";
    context.lineWidth = size * width;
    context.beginPath();
    context.moveTo(points[0][0] * width - 0.01, points[0][1] * width); // a line of no length draws no dot
    for (const [x, y] of points) context.lineTo(x * width, y * width);
    context.stroke();
  }
  return context;
}

function change(next) {
  states.push(next);
  refresh();
}

function undo() {
  if (states.length > 1) states.pop();
  else states[0] = strokes().slice(0, -1); // A restored mask has no history, so drop its last stroke.
  refresh();
}

function refresh() {
  draw(canvas, INK);
  byId("painter-undo").disabled = states.length === 1 && strokes().length === 0;
  byId("painter-clear").disabled = strokes().length === 0;
  byId("painter-keep").disabled = strokes().every((stroke) => stroke.erases);
}

function place({ clientX, clientY }) {
  const { left, top, width } = canvas.getBoundingClientRect();
  return [(clientX - left) / width, (clientY - top) / width];
}

canvas.addEventListener("pointerdown", (event) => {
  if (pointer !== null || event.button !== 0) return;
  pointer = event.pointerId;
  canvas.setPointerCapture(pointer);
  const size = (byId("painter-size").value / 100) * Math.min(1, canvas.height / canvas.width);
  change([...strokes(), { erases: byId("painter-erase").checked, size, points: [place(event)] }]);
});
canvas.addEventListener("pointermove", (event) => {
  if (event.pointerId !== pointer) return;
  strokes().at(-1)?.points.push(place(event));
  refresh();
});
canvas.addEventListener("lostpointercapture", (event) => event.pointerId === pointer && (pointer = null));
byId("painter-undo").addEventListener("click", undo);
byId("painter-clear").addEventListener("click", () => change([]));
byId("painter-keep").addEventListener("click", () => dialog.close("keep"));
addView(({ form }) => {
  if (form) return; // Without one, the key has changed, and its picture and strokes must go.
  dialog.close();
  picture.removeAttribute("src");
  states = [[]];
  refresh();
});

// Builds the form from a model's input schema. No field is known here by name.
//
// Required fields and files come first, then six short settings, and the rest go under "More settings".
// These marks in the schema shape a field:
//
//   contentMediaType            a drop zone for up to `maxItems` files
//   "x-mask-of": FIELD          the mask painter, on that field's first picture, or else on that of "x-start"
//   "x-start"                   the file that Vary this fills
//   a list of objects           a row for each
//   "x-listed-as": NAME         a menu of that list in the model's entry in /v1/models, or no control if it is empty.
//                               In a list of objects, it is the menu of each row's `name`.
//   "format": "textarea"        a text area. Any other list or object gets one that takes JSON.
//   enum, or a boolean          a menu
//   title, description          the label and its tooltip
//   default, examples           the placeholder and suggestions
//   "x-in-view"                 a place among the first fields
//   "x-shown-with": [FIELD]     a place there too, while one of those fields has a file
//   "x-folded"                  a place under "More settings"
//   "x-alias", "x-unavailable"  no control at all, as for `const`

import { call } from "./api.js";
import { element } from "./dom.js";
import { maskControl } from "./mask.js";
import { referencesControl } from "./references.js";
import { rowsControl } from "./rows.js";

const SETTINGS_IN_VIEW = 6;

/** `model` is an entry of GET /v1/models. */
export function buildForm(model, onChange) {
  const schema = model.input_schema;
  const listed = (field) => model[field["x-listed-as"]];
  const fields = offered(model).filter((field) => listed(field)?.length !== 0);
  const masks = fields.filter((field) => field["x-mask-of"]);
  const startField = fields.find(isStart);
  const followers = fields.filter((field) => field["x-shown-with"]);
  for (const field of fields) {
    if (listed(field)) (field.parts?.find((part) => part.name === "name") ?? field).choices = listed(field);
    field.control = makeControl(field, changed, (item) => inspect(field, item));
    field.row = row(field);
  }

  function changed() {
    for (const mask of masks) {
      const marked = fields.find((field) => field.name === mask["x-mask-of"]);
      mask.control.follow((marked?.control.save()[0] ?? startField?.control.save()[0])?.link);
    }
    const isFilled = (name) => fields.find((field) => field.name === name)?.control.save().length > 0;
    for (const field of followers) field.row.hidden = ![field.name, ...field["x-shown-with"]].some(isFilled);
    onChange();
  }

  const fileField = (target, kind = "") => {
    const candidates = fields.filter((field) => field.media?.startsWith(kind) && !field["x-mask-of"]);
    const pointed = fields.find((field) => field.media && field.row.contains(target));
    return pointed ?? candidates[0];
  };

  /** Has the service check one file, in a request that holds nothing else. Resolves to its fault, if any. */
  async function inspect({ media }, item) {
    const { name, type } = fileField(null, media);
    const input = Object.fromEntries(fields.filter((field) => field.required).map((field) => [field.name, "a"]));
    input[name] = type === "array" ? [item.link] : item.link;
    const error = await call("POST", "v1/jobs/check", { body: { model: model.id, input } }).catch((error) => error);
    return error.param?.startsWith(`input.${name}`) ? error.message.replace(error.param, () => item.name) : null;
  }

  const main = fields.filter((field) => field.required || field.media || field["x-in-view"] || field["x-shown-with"]);
  const settings = fields.filter((field) => !main.includes(field));
  const isFolded = (field) => field.isLong || field["x-folded"];
  const inView = settings.filter((field) => !isFolded(field)).slice(0, SETTINGS_IN_VIEW);
  const folded = settings.filter((field) => !inView.includes(field)).sort((one, other) => one.isLong - other.isLong);
  const grid = (some) => element("div", { class: "settings" }, some.map((field) => field.row));
  const more = element("details", { hidden: !folded.length }, element("summary", {}, "More settings"), grid(folded));
  const collect = (get) =>
    Object.fromEntries(fields.map((field) => [field.name, get(field)]).filter(([, it]) => it !== undefined));

  function restore(saved = {}) {
    const masksLast = [...fields.filter((field) => !masks.includes(field)), ...masks];
    for (const field of masksLast) field.control.restore(saved[field.name]);
    more.open ||= folded.some((field) => saved[field.name]?.length);
  }

  return {
    nodes: [...main.map((field) => field.row), grid(inView), more],
    fields,
    restore,
    save: () => collect((field) => field.control.save()),
    /** The job's input. `link` may give something else in each file's place. */
    input: (link) => collect((field) => field.control.value(link)),
    clear: (names) => fields.filter((field) => names.includes(field.name)).forEach((field) => field.control.restore()),
    focus: () => document.getElementById(fields[0].id).focus(),

    /** The file field that `target` lies in, or else the first that takes that `kind` of file. */
    fileField,
    editField: fields.find(isReference),
    startField,

    /** A job's input as a saved form. It is not whole if the job had uploads, which its input only names. */
    fromInput(input) {
      const links = (field) => [input[field.name] ?? []].flat();
      const isReusable = (link) => /^(job|file|https?):/.test(link);
      const files = (field) => links(field).filter(isReusable).map((link) => ({ link }));
      return {
        saved: collect((field) => (field.media ? files(field) : asText(field, input[field.name]))),
        isWhole: fields.every((field) => !field.media || links(field).every(isReusable)),
      };
    },

    /** A message with each field called by its label, and if `isSent`, each upload by its own name. */
    inItsWords: (message, isSent = true) =>
      message.replace(/\b(?:input\.(\w+)|([a-z]+_\w+))(?:\[(\d+)\])?/g, (place, full, bare, index) => {
        const field = fields.find(({ name }) => name === (full ?? bare));
        if (!field) return place.replace("input.", "");
        const upload = isSent && field.media && field.control.save()[index ?? 0]?.name;
        return upload || (index ? `${labelOf(field)} ${Number(index) + 1}` : labelOf(field));
      }),

    /** Marks the field that an error's `param` names, and no other. */
    blame(param) {
      const name = param?.match(/^input\.(\w+)/)?.[1];
      for (const field of fields) {
        const control = field.row.querySelector(`#${CSS.escape(field.id)}`);
        control.setAttribute("aria-invalid", field.name === name);
        if (field.name !== name) continue;
        more.open ||= folded.includes(field);
        control.focus();
        control.scrollIntoView({ block: "center" }); // On a phone, the error covers the foot of the form.
      }
    },
  };
}

const isOffered = (field) =>
  !field["x-alias"] && !field["x-unavailable"] && (field.required || !("const" in field));

const isStart = (field) => field["x-start"];
const isReference = (field) => field.media?.startsWith("image/") && !field["x-mask-of"] && !isStart(field);
const offered = ({ input_schema: schema }) => readFields(schema, schema).filter(isOffered);

export const canEdit = (model) => offered(model).some(isReference);
export const canVary = (model) => offered(model).some(isStart);

function makeControl(field, changed, inspect) {
  if (field["x-mask-of"]) return maskControl(field, changed, inspect);
  if (field.media) return referencesControl(field, changed, inspect);
  return field.parts ? rowsControl(field, (part) => plainControl(part, changed), changed) : plainControl(field, changed);
}

function readFields(object, schema) {
  return Object.entries(object.properties).map(([name, declared]) => readField(name, declared, object, schema));
}

function readField(name, declared, object, schema) {
  const resolve = (node = {}) => {
    const inner = schema.$defs?.[node.$ref?.split("/").pop()] ?? node.anyOf?.find((it) => it.type !== "null");
    return inner ? { ...resolve(inner), ...node } : node;
  };
  const field = resolve(declared);
  const takesNumbers = [field, ...(field.anyOf ?? [])].some((option) => ["integer", "number"].includes(option.items?.type));
  const isJson = !takesNumbers && (field.type === "array" || field.type === "object");
  const item = resolve(field.items);
  return {
    ...field,
    name,
    id: `field-${name}`,
    description: field.description?.replaceAll("`", ""),
    required: object.required?.includes(name) ?? false,
    media: field.contentMediaType ?? item.contentMediaType,
    parts: object === schema && item.properties ? readFields(item, schema) : null,
    choices: field.type === "boolean" ? [true, false] : field.enum,
    isNumber: field.type === "integer" || field.type === "number",
    isLong: field.format === "textarea" || isJson,
    isJson,
    takesNumbers,
  };
}

function labelOf(field) {
  const title = (field.title ?? field.name).replace(/^Num /, "").replace(/\b[A-Z][a-z]*\b/g, (word) => word.toLowerCase());
  // One letter makes a poor label, and its description's first words a better one.
  const words = title.length === 1 && field.description ? field.description.split(" ", 2).join(" ") : title;
  return words[0].toUpperCase() + words.slice(1);
}

function row(field) {
  const tryExample = (example) => () => field.control.restore(example);
  const examples = (field.required ? (field.examples ?? []) : []).map((example) =>
    element("button", { type: "button", class: "chip", onclick: tryExample(example) }, example),
  );
  return element(
    "div",
    { class: field.isLong || field.media ? "field wide" : "field" },
    element("label", { for: field.id, title: field.description }, labelOf(field)),
    field.control.node,
    !field.required && field.examples && element("datalist", { id: `${field.id}-examples` }, field.examples.map(option)),
    examples.length > 0 && element("div", { class: "examples", role: "group", "aria-label": "Examples" }, examples),
  );
}

const option = (value) => element("option", { value: String(value) }, String(value));

// Its state is its text. An empty one is left out of the request, so the service's default holds.
function plainControl(field, changed) {
  const { description } = field;
  const shared = { id: field.id, title: description, "aria-description": description, oninput: changed };
  const usual = String(field.default ?? (field.choices ? "not set" : "auto"));
  let node;
  if (field.choices) {
    const others = field.choices.filter((choice) => choice !== field.default);
    const unset = field.required ? null : element("option", { value: "" }, usual);
    node = element("select", shared, unset, others.map(option));
  } else if (field.isLong) {
    node = element("textarea", { ...shared, rows: field.required ? 4 : 2, placeholder: description, dir: "auto" });
  } else {
    const inputmode = !field.takesNumbers && { integer: "numeric", number: "decimal" }[field.type];
    const list = field.examples && `${field.id}-examples`;
    node = element("input", { ...shared, inputmode, list, placeholder: field.required ? "" : usual, autocomplete: "off" });
  }
  // A space is a text too: some models take it for an empty negative prompt.
  const isEmpty = () => (field.format === "textarea" ? node.value : node.value.trim()) === "";
  return {
    node,
    save: () => node.value,
    restore(text) {
      node.value = text ?? "";
      if (node.selectedIndex === -1) node.selectedIndex = 0;
      changed();
    },
    value: () => (isEmpty() && !field.required ? undefined : fromText(field, node.value)),
  };
}

// What cannot be read is sent as it was typed, and the service says what is wrong with it.
function fromText(field, text) {
  if (field.choices) return field.choices.find((choice) => String(choice) === text);
  if (field.takesNumbers && (!field.isNumber || /[,[]/.test(text))) {
    return text.split(/[\s,;[\]]+/).filter(Boolean).map((piece) => fromText({ isNumber: true }, piece));
  }
  if (field.isNumber) {
    const number = Number(field.type === "number" ? text.replace(",", ".") : text);
    return Math.abs(number) <= Number.MAX_SAFE_INTEGER ? number : text.trim();
  }
  try {
    return field.isJson ? JSON.parse(text) : text;
  } catch {
    return text;
  }
}

function asText(field, value) {
  const texts = (item) => Object.fromEntries(field.parts.map((part) => [part.name, asText(part, item[part.name])]));
  if (field.parts) return value?.map(texts);
  if (value == null || JSON.stringify(value) === JSON.stringify(field.default)) return "";
  return field.isJson || Array.isArray(value) ? JSON.stringify(value) : String(value);
}

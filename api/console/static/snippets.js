// The form's request as a program that saves its result. The key comes from the environment, and is never copied.
// A file that was chosen from the disk is named. One that was pasted or painted, or whose name another file has,
// is in the program itself.

import { byId, copy, randomId, show } from "./dom.js";
import { addView, state } from "./state.js";

const EXTENSIONS = { jpeg: "jpg", text: "txt" };
const LONG_DATA = /(;base64,[\w+/]{40})[\w+/=]{40,}/g;

const forShell = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

const files = () => Object.values(state.form.save()).flat().filter((item) => item.isOnDisk);
const isNamed = (item) => item.isOnDisk && files().every(({ name, link }) => name !== item.name || link === item.link);

function program() {
  const url = new URL(".", location).href.slice(0, -1);
  return { curl, python }[document.querySelector("#languages :checked").value](url, state.model, state.form);
}

export function showCode() {
  if (!state.form) return;
  const names = files().filter(isNamed).map((item) => item.name);
  byId("code").textContent = program().replace(LONG_DATA, "$1… (Copy takes all of it)");
  show(byId("code-files"), names.length > 0 && `Run it in the folder that holds ${names.join(", ")}.`);
  byId("copy").textContent = "Copy";
  if (!byId("code-dialog").open) byId("code-dialog").showModal();
}

export async function copyCode() {
  await copy(program(), byId("code"));
  byId("copy").textContent = "Copied";
}

addView(({ form }) => {
  if (form) return;
  byId("code-dialog").close();
  byId("code").textContent = "";
});

function curl(url, model, form) {
  const mark = `file-${randomId()}-`;
  const names = [];
  const input = form.input((item) => (isNamed(item) ? `${mark}${names.push(item.name) - 1}` : item.link));
  // A file is too long for an argument, so the body is a here-document, in which these three are special.
  const body = JSON.stringify({ model: model.id, input }, null, 2)
    .replace(/[\\$`]/g, "\\$&")
    .replace(new RegExp(`${mark}(\\d+)`, "g"), (_, at) => `$(base64 < ${forShell(names[at])} | tr -d '\\n')`);
  const setting = (name) => input[name] ?? model.input_schema.properties[name]?.default;
  const format = setting("output") === "text" ? "text" : (setting("output_format") ?? "png");
  const saves = Array.from({ length: Math.min(Number(setting("n")) || 1, 100) }, (_, index) => {
    const file = forShell(`result${index ? `-${index + 1}` : ""}.${EXTENSIONS[format] ?? format}`);
    return `curl -fsS -H "$key" "$jobs/$id/outputs/${index}?wait=600" -o ${file}`;
  });
  return [
    `jobs=${forShell(`${url}/v1/jobs`)}`,
    'key="Authorization: Bearer $INKMILL_API_KEY"',
    `curl -sS -H "$key" -H 'Content-Type: application/json' "$jobs" -o job.json -d @- <<JSON`,
    body,
    "JSON",
    "cat job.json",
    `id=$(cut -d '"' -f 4 job.json)`,
    ...saves,
    "",
  ].join("\n");
}

function python(url, model, form) {
  const input = form.input((item) => (isNamed(item) ? item.name : item.link));
  return [
    "from inkmill.client import Client",
    "",
    `client = Client(${literal(url)})  # the key comes from INKMILL_API_KEY`,
    "job = client.generate(",
    "    {",
    ...Object.entries(input).map(([name, value]) => `        ${literal(name)}: ${literal(value)},`),
    "    },",
    `    model=${literal(model.id)},`,
    ")",
    'print(client.save(job, "."))',
  ].join("\n");
}

function literal(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map((entry) => entry.map(literal).join(": ")).join(", ")}}`;
}

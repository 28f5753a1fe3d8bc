// Builds elements. Strings only ever become text nodes, so nothing that a user typed can become markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

/** Shows `text` in `node`, or hides the node if there is none. */
export function show(node, text) {
  if (node.textContent !== (text || "")) node.textContent = text || "";
  node.hidden = !text;
}

export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Gives `parent` these children, and leaves in place those that it has, so that focus and selection stay. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** Replaces `parent`'s children with `make()` only if `facts`, from which they are made, have changed. */
export function redraw(parent, facts, make) {
  const text = JSON.stringify(facts);
  if (drawn.get(parent) === text) return;
  drawn.set(parent, text);
  parent.replaceChildren(...make().filter(Boolean));
}
const drawn = new WeakMap();

/** Each cell knows its heading, so that a phone can show the rows as cards. */
export function table(headings, rows) {
  const cell = (value, column) => element("td", { "data-heading": headings[column] }, value ?? "–");
  const head = element("thead", {}, element("tr", {}, headings.map((heading) => element("th", {}, heading))));
  return element("table", {}, head, element("tbody", {}, rows.map((row) => element("tr", {}, row.map(cell)))));
}

export function duration(seconds) {
  if (seconds < 9.95) return `${Number(seconds.toFixed(1))} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
}

/** Swaps a box for an empty one. Merely emptied, it would give its text back to Undo. */
export function renew(box) {
  const fresh = Object.assign(box.cloneNode(), { value: "" });
  const hadFocus = document.activeElement === box;
  box.replaceWith(fresh);
  if (hadFocus) fresh.focus();
}

/** Copies `text`, which the node `shown` displays in whole or in part. */
export async function copy(text, shown) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain http has no clipboard API, except on localhost.
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  addEventListener("copy", put, { once: true });
  getSelection().selectAllChildren(shown);
  document.execCommand("copy");
}

// Not crypto.randomUUID, which a page on plain http lacks.
export const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

// What the scripts share. Text from a run enters the page only as text nodes, or through `label` in a chart.
"use strict";

const ORIGIN_COLOURS = 8; // `--origin-0` and up, in report.css.
const $ = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** The overview pack, with `byId` and `timed` added. `main.js` fills it. */
const run = {};

/** The records of one of `packs.py`'s packs. */
async function unpack(name) {
  const text = atob($(`${name}-pack`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const opened = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const lines = (await new Response(opened).text()).split("\n");
  return lines.filter(Boolean).map((line) => JSON.parse(line));
}

/** Characters that would hide or reorder text are spelled out, as in the terminal. */
function plain(text) {
  const spell = (found) => {
    const hex = found.charCodeAt(0).toString(16);
    return hex.length > 2 ? `\\u${hex}` : `\\x${hex.padStart(2, "0")}`;
  };
  return String(text).replaceAll("\r\n", "\n").replace(run.control, spell);
}

/** Children may be nodes, text, lists of those, or false for nothing. */
function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) node.append(child instanceof Node ? child : plain(child));
  }
  return node;
}

function table(columns, rows, classOf) {
  const cells = (tag, values) => values.map((value, i) => element(tag, { class: classOf(i) }, value));
  const node = element("table", {}, element("thead", {}, element("tr", {}, cells("th", columns))));
  const body = node.createTBody();
  for (const values of rows) body.insertRow().append(...cells("td", values));
  return element("div", { class: "scroll" }, labelCells(node));
}

/** On a narrow screen a row wraps, and each cell carries its column's title. */
function labelCells(table) {
  let titles = [];
  for (const row of table.querySelectorAll("tr")) {
    if (row.parentNode.tagName === "THEAD") titles = [...row.cells].map((cell) => cell.textContent);
    else titles.forEach((title, column) => (row.cells[column].dataset.label = title));
  }
  return table;
}

/** Plotly reads tags and entities in text. */
const label = (text) => plain(text).replace(/[&<>%]/g, (found) => `&#${found.charCodeAt(0)};`);
const shorten = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const count = (number) => number.toLocaleString("en-US");
const dollars = (cost) => `$${cost.toFixed(cost < 1 ? 4 : 2)}`;
const muted = (...text) => element("p", { class: "muted" }, text);
const code = (text) => element("code", {}, text);
const chips = (items) => element("div", { class: "chips" }, items);
const section = (title, ...body) => element("section", {}, element("h2", {}, title), body);
const link = (id) => element("a", { class: "id", href: `#${id}` }, id);
const standing = (candidate) =>
  element("span", { class: `standing ${candidate.standing}` }, candidate.standing);
const originTint = (origin) => `origin-${run.origins.indexOf(origin) % ORIGIN_COLOURS}`;
const maker = (candidate) => candidate.request?.model ?? candidate.origin;
const seedName = (seed) => shorten(seed.gist.replace(/\.py(:.*)?$/, ""), 20);
const hasFailed = (candidate) => run.failures.includes(candidate.standing);
const isConfirmed = (candidate) => ["best", "confirmed"].includes(candidate.standing);

/** In time, so negative is faster. */
function change(before, after) {
  if (!before?.time || !after.time || before === after) return "";
  const percent = 100 * (after.time / before.time - 1);
  return `${percent < 0 ? "−" : "+"}${Math.abs(percent).toFixed(2)}%`;
}

/** From its seed down to itself. */
function lineage(candidate) {
  const line = [];
  for (let step = candidate; step; step = run.byId.get(step.parent)) line.push(step);
  return line.reverse();
}

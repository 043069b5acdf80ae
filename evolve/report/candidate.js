// A candidate's page, at #ID. After the id may come a tab, or a line of its source: #ID/diff, #ID/L12.

const MOST_LINES = 20000; // Of a source or a diff. A browser stalls on many more.
const opened = {};

/** A pack is opened when a page first needs it. `pool` is the text that its records share. */
function load(name) {
  opened[name] ??= unpack(name).then((records) => ({
    pool: records.flatMap((record) => record.new),
    byId: new Map(records.map((record) => [record.id, record])),
  }));
  return opened[name];
}

async function candidatePage(candidate, part) {
  const { pool, byId } = await load("programs");
  const record = byId.get(candidate.id);
  if (!record) return [summary(candidate, { note: candidate.gist }), leftOut(candidate)];
  const [seed] = lineage(candidate);
  const tabs = {
    source: record.source && ["Source", () => source(candidate, record, pool, part)],
    diff: record.diff && [`Diff against ${candidate.parent}`, () => diff(record.diff, pool)],
    seed: record.seedDiff && [`Diff against its seed, ${seed.id}`, () => diff(record.seedDiff, pool)],
    prompt: candidate.request && ["Prompt and reply", () => conversation(candidate)],
  };
  return [
    summary(candidate, record),
    record.reason && section("Why it is not ranked", element("pre", {}, record.reason)),
    ["queued", "infra_error"].includes(candidate.standing) &&
      muted("It has not been evaluated yet, so it is neither right nor wrong."),
    record.damaged &&
      element("p", { class: "warning" }, "Its program's file, or an ancestor's, is missing or has changed."),
    element("div", { class: "pairs evidence" }, record.tables.map(evidence)),
    await tabbed(candidate, tabs, part),
  ];
}

/** `tabs` has, by name, a title and a function that makes the content. */
async function tabbed(candidate, tabs, part) {
  const names = Object.keys(tabs).filter((name) => tabs[name]);
  if (!names.length) return null;
  const current = names.includes(part) ? part : names[0];
  const links = names.map((name) => element("a", { href: `#${candidate.id}/${name}` }, tabs[name][0]));
  links[names.indexOf(current)].setAttribute("aria-current", "page");
  const content = await tabs[current][1]();
  return element("section", { id: "tabs" }, element("nav", { class: "tabs" }, links), content);
}

const leftOut = ({ id }) =>
  muted("The rest is left out, to keep this file small. ", code(`evolve show --id ${id}`), " has it.");

function figure(name, value, remark) {
  const details = [element("dd", {}, value), element("dd", { class: "muted" }, remark)];
  return value && element("div", {}, element("dt", {}, name), details);
}

function summary(candidate, record) {
  const [best, parent] = [run.byId.get(run.best), run.byId.get(candidate.parent)];
  const ranked = run.candidates.filter((other) => other.rank).length;
  const unconfirmed = candidate.rank ? "only screened" : "not ranked";
  const trust = isConfirmed(candidate) ? "confirmed on fresh inputs" : unconfirmed;
  const figures = [
    figure(`Time on the ${candidate.gpu ?? run.gpu}`, candidate.measured, trust),
    figure("Rank", candidate.rank && count(candidate.rank), `of ${count(ranked)} correct kernels`),
    figure("Against the best", change(best, candidate), best && link(best.id)),
    figure("Against its parent", change(parent, candidate), parent && link(parent.id)),
  ];
  const knobs = Object.entries(record.knobs ?? {}).map(([name, value]) => code(`${name} = ${value}`));
  const ancestors = lineage(candidate).map((step, index) => [index > 0 && " → ", link(step.id)]);
  return element(
    "section",
    {},
    element("h1", {}, element("span", { class: "id" }, candidate.id), " ", standing(candidate)),
    muted(provenance(candidate), record.digest && [" · digest ", code(record.digest)]),
    element("p", {}, record.note),
    candidate.measured && element("dl", { class: "figures" }, figures),
    parent && muted("Lineage: ", ancestors),
    chips(knobs),
  );
}

function provenance(candidate) {
  const { operator, tokens, cost, others } = candidate.request ?? {};
  const facts = [
    maker(candidate),
    operator,
    tokens && `${count(tokens)} tokens`,
    cost && dollars(cost),
  ];
  return [
    facts.filter(Boolean).join(" · "),
    others && [" · also shown", others.split(" ").map((id) => [" ", link(id)])],
  ];
}

function evidence([title, columns, rows, numeric]) {
  const classOf = (index) =>
    numeric.includes(index) ? "number" : index === columns.length - 1 ? "wide" : "";
  return section(title, table(columns, rows, classOf));
}

/** A line's number is drawn by the style sheet and a blank line holds a break, so a selection copies as it reads. */
function codeLine(kind, gutters, spans) {
  const text = spans.filter(([, text]) => text).map(([kind, text]) => element("span", { class: kind }, text));
  return element("div", { class: kind }, gutters, text.length ? text : element("br", {}));
}

const moreLines = (total, remedy) =>
  total > MOST_LINES && muted(`The first ${count(MOST_LINES)} of ${count(total)} lines are shown. `, remedy);

/** The stored file, with none of the page's escapes. */
function exactSource(record, pool) {
  const lines = record.source.map((number) => pool[number].map(([, text]) => text).join(""));
  return lines.join("\n") + (record.endsInNewline ? "\n" : "");
}

/** A report that is served over plain HTTP has no `navigator.clipboard`. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!copied) throw new Error("The browser refused to copy.");
}

function sourceActions(candidate, record, pool) {
  const outcome = element("span", { class: "muted", role: "status" });
  const [copyButton, downloadButton] = ["Copy", "Download"].map((name) => element("button", {}, name));
  copyButton.onclick = () =>
    copy(exactSource(record, pool)).then(
      () => (outcome.textContent = "Copied."),
      () => (outcome.textContent = "The browser refused to copy. Use Download."),
    );
  downloadButton.onclick = () => {
    const href = URL.createObjectURL(new Blob([exactSource(record, pool)], { type: "text/x-python" }));
    element("a", { href, download: `${candidate.id}.py` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  return element("div", { class: "actions" }, copyButton, downloadButton, outcome);
}

function source(candidate, record, pool, part) {
  const address = (line) => `#${candidate.id}/L${line}`;
  const techniques = Object.entries(record.techniques).map(([name, line]) =>
    element("a", { href: address(line) }, name, element("span", { class: "muted" }, ` line ${line}`)),
  );
  const lines = record.source.slice(0, MOST_LINES).map((text, index) => {
    const line = index + 1;
    const gutter = element("a", { class: "gutter", href: address(line), tabindex: "-1", "data-text": line });
    return codeLine(part === `L${line}` && "cited", gutter, pool[text]);
  });
  return [
    sourceActions(candidate, record, pool),
    element("div", { class: "chips techniques" }, techniques),
    element("div", { class: "code" }, lines),
    moreLines(record.source.length, "Copy and Download give the whole file."),
  ];
}

function diff(hunks, pool) {
  const row = ([before, after, text]) => {
    const [kind, sign] = !before ? ["added", "+"] : !after ? ["removed", "−"] : ["", ""];
    const gutters = [before, after].map((line) => element("span", { class: "gutter", "data-text": line }));
    return codeLine(kind, [gutters, element("span", { class: "sign", "data-text": sign })], pool[text]);
  };
  let total = 0;
  const blocks = hunks.map((rows) => {
    const shown = rows.slice(0, Math.max(0, MOST_LINES - total));
    total += rows.length;
    return shown.length > 0 && element("div", { class: "code diff" }, shown.map(row));
  });
  const rest = moreLines(total, [code("evolve diff"), " gives them all."]);
  return total ? [blocks, rest] : muted("The two programs have the same lines.");
}

async function conversation(candidate) {
  const { pool, byId } = await load("conversations");
  const record = byId.get(candidate.id);
  const text = (paragraphs) => element("pre", {}, paragraphs.map((number) => pool[number]).join("\n\n"));
  return record
    ? [section("Reply", text(record.reply)), section("Prompt", text(record.prompt))]
    : leftOut(candidate);
}

// A candidate's page, at #ID. After the id may come a tab, or a line of its source: #ID/diff, #ID/L12.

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
  const tabs = {
    source: record.source && ["Source", () => source(candidate, record, pool, part)],
    diff: record.diff && [`Diff against ${candidate.parent}`, () => diff(record.diff, pool)],
    prompt: candidate.request && ["Prompt and reply", () => conversation(candidate)],
  };
  const names = Object.keys(tabs).filter((name) => tabs[name]);
  const current = names.includes(part) ? part : names[0];
  const tab = (name) =>
    element(
      "a",
      { href: `#${candidate.id}/${name}`, "aria-current": name === current && "page" },
      tabs[name][0],
    );
  return [
    summary(candidate, record),
    record.reason && section("Why it is not ranked", element("pre", {}, record.reason)),
    record.damaged &&
      element("p", { class: "warning" }, "Its program's file, or its parent's, is missing or has changed."),
    element("div", { class: "pairs evidence" }, record.tables.map(evidence)),
    current &&
      element(
        "section",
        { id: "tabs" },
        element("nav", { class: "tabs" }, names.map(tab)),
        await tabs[current][1](),
      ),
  ];
}

const section = (title, ...body) => element("section", {}, element("h2", {}, title), body);

function leftOut(candidate) {
  const command = element("code", {}, `evolve show --id ${candidate.id}`);
  return muted("The rest is left out, to keep this file small. ", command, " has it.");
}

function summary(candidate, record) {
  const [best, parent] = [run.byId.get(run.best), run.byId.get(candidate.parent)];
  const ranked = run.candidates.filter((other) => other.rank).length;
  const figure = (name, value, remark) =>
    value &&
    element(
      "div",
      {},
      element("dt", {}, name),
      element("dd", {}, value),
      element("dd", { class: "muted" }, remark),
    );
  const trust = isConfirmed(candidate)
    ? "confirmed on fresh inputs"
    : candidate.rank
      ? "only screened"
      : "not ranked";
  const figures = [
    figure(`Time on the ${candidate.card ?? run.card}`, candidate.measured, trust),
    figure("Rank", candidate.rank && count(candidate.rank), `of ${count(ranked)} correct kernels`),
    figure("Against the best", change(best, candidate), best && link(best.id)),
    figure("Against its parent", change(parent, candidate), parent && link(parent.id)),
  ];
  const knobs = Object.entries(record.knobs ?? {}).map(([name, value]) =>
    element("code", {}, `${name} = ${value}`),
  );
  return element(
    "section",
    {},
    element("h1", {}, element("span", { class: "id" }, candidate.id), " ", standing(candidate)),
    muted(provenance(candidate), record.digest && [" · digest ", element("code", {}, record.digest)]),
    element("p", {}, record.note),
    candidate.measured && element("dl", { class: "figures" }, figures),
    parent &&
      muted(
        "Lineage: ",
        lineage(candidate).map((step, index) => [index > 0 && " → ", link(step.id)]),
      ),
    element("div", { class: "chips" }, knobs),
  );
}

function provenance(candidate) {
  const { operator, tokens, cost, others } = candidate.request ?? {};
  const facts = [
    maker(candidate),
    operator,
    tokens && `${count(tokens)} tokens`,
    cost && `$${cost.toFixed(4)}`,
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

const coloured = (spans) =>
  element(
    "span",
    {},
    spans.map(([kind, text]) => element("span", { class: kind }, text)),
  );

function source(candidate, record, pool, part) {
  const address = (line) => `#${candidate.id}/L${line}`;
  const techniques = Object.entries(record.techniques).map(([name, line]) =>
    element("a", { href: address(line) }, name, element("span", { class: "muted" }, ` line ${line}`)),
  );
  const lines = record.source.map((text, index) => {
    const gutter = element("a", { class: "gutter", href: address(index + 1), tabindex: "-1" }, index + 1);
    return element("div", { class: part === `L${index + 1}` && "cited" }, gutter, coloured(pool[text]));
  });
  return [
    element("div", { class: "chips techniques" }, techniques),
    element("div", { class: "code" }, lines),
  ];
}

function diff(hunks, pool) {
  const row = ([before, after, text]) => {
    const [kind, sign] = !before ? ["added", "+"] : !after ? ["removed", "−"] : ["", ""];
    const gutters = [before, after].map((line) => element("span", { class: "gutter" }, line || ""));
    return element(
      "div",
      { class: kind },
      gutters,
      element("span", { class: "sign" }, sign),
      coloured(pool[text]),
    );
  };
  const blocks = hunks.map((rows) => element("div", { class: "code" }, rows.map(row)));
  return blocks.length ? blocks : muted("It is the same program as its parent.");
}

async function conversation(candidate) {
  const { pool, byId } = await load("conversations");
  const record = byId.get(candidate.id);
  const text = (paragraphs) => element("pre", {}, paragraphs.map((number) => pool[number]).join("\n\n"));
  return record
    ? [section("Reply", text(record.reply)), section("Prompt", text(record.prompt))]
    : leftOut(candidate);
}

// The family tree: generations from top to bottom, laid out in pixels so that no point covers another.

const MOST_NODES = 400;
const SPACING = { point: 24, widest: 64, seed: 150, generation: 16 };
const LINEAGE_MARGIN = { l: 22, r: 0, t: 52, b: 0 };

/** The winner's line and the seeds, then whole lines by rank until the chart is full. */
function prune() {
  const kept = new Set();
  const seeds = run.candidates.filter((candidate) => !candidate.parent);
  for (const candidate of [run.byId.get(run.best), ...seeds, ...run.candidates]) {
    if (kept.size >= MOST_NODES) break;
    for (let step = candidate; step && !kept.has(step); step = run.byId.get(step.parent)) kept.add(step);
  }
  return [...kept].sort((a, b) => a.number - b.number);
}

/** Each generation, with the children of one parent side by side. */
function generations(nodes) {
  const children = new Map([undefined, ...nodes.map(({ id }) => id)].map((id) => [id, []]));
  for (const node of nodes) children.get(node.parent).push(node);
  const found = [];
  for (let own = children.get(undefined); own.length; own = own.flatMap(({ id }) => children.get(id))) {
    found.push(own);
  }
  return found;
}

/** A generation stands under its parents, and wraps into more rows where it is wider than the chart. */
function arrange(nodes, width) {
  const [places, tops] = [new Map(), []];
  let y = SPACING.point;
  for (const own of generations(nodes)) {
    const [least, most] = tops.length ? [SPACING.point, SPACING.widest] : [SPACING.seed, width];
    const rows = Math.ceil(own.length / Math.max(1, Math.floor(width / least)));
    const columns = Math.ceil(own.length / rows);
    const step = Math.min(most, width / columns);
    const middle = own.reduce((sum, node) => sum + (places.get(node.parent)?.x ?? 0), 0) / own.length;
    const left = Math.max(0, Math.min(width - columns * step, middle - (columns * step) / 2));
    const rowHeight = SPACING.point + (tops.length ? 0 : SPACING.generation); // A seed has its name above it.
    own.forEach((node, index) => {
      places.set(node.id, {
        x: left + (Math.floor(index / rows) + 0.5) * step,
        y: y + (index % rows) * rowHeight,
      });
    });
    tops.push(y);
    y += rows * rowHeight + SPACING.generation;
  }
  return { places, tops, height: y - SPACING.generation };
}

/** The chart takes its height before it is drawn, so that the page does not shift under the reader. */
function layOutLineage() {
  const chart = $("lineage-chart");
  if (!chart?.clientWidth) return null;
  const [nodes, width] = [prune(), chart.clientWidth - LINEAGE_MARGIN.l];
  const layout = arrange(nodes, width);
  chart.style.height = `${layout.height + LINEAGE_MARGIN.t}px`;
  const some = `These are the ${count(nodes.length)} best ranked with their ancestors, of ${count(run.candidates.length)}.`;
  $("lineage-note").textContent = nodes.length < run.candidates.length ? some : "";
  return { nodes, width, ...layout };
}

function branches(nodes, places, line) {
  const [x, y] = [[], []];
  for (const node of nodes.filter((node) => node.parent)) {
    const [from, to] = [places.get(node.parent), places.get(node.id)];
    x.push(from.x, to.x, null);
    y.push(from.y, to.y, null);
  }
  return { mode: "lines", x, y, line, hoverinfo: "skip", showlegend: false };
}

function drawLineage() {
  const { nodes, width, height, places, tops } = layOutLineage();
  const line = new Set(lineage(run.byId.get(run.best)));
  const kind = (node) => (node.time ? node.origin : hasFailed(node) ? "failed" : "not timed");
  const dots = ["not timed", "failed", ...run.origins].map((name) => {
    const own = nodes.filter((node) => kind(node) === name);
    const size = own.map((node) => (node.id === run.best ? 15 : line.has(node) || !node.parent ? 11 : 8));
    const symbol = { seed: "diamond", failed: "x", "not timed": "circle-open" }[name] ?? "circle";
    const tint = colour({ failed: "bad", "not timed": "muted" }[name] ?? originTint(name));
    const marker = { color: tint, size, symbol, opacity: 1, line: { width: name === "not timed" ? 1 : 0 } };
    const names = { mode: "markers+text", textposition: "top center", cliponaxis: false };
    const text = own.map((node) => (node.parent ? "" : label(seedName(node))));
    return points(
      own,
      (node) => places.get(node.id).x,
      (node) => places.get(node.id).y,
      { name: label(name), marker, ...(text.some(Boolean) && { text, ...names }) },
    );
  });
  const edges = [
    branches(nodes, places, { color: `${colour("muted")}55`, width: 0.8 }),
    branches([...line], places, { color: colour("accent"), width: 2.5 }),
  ];
  return draw("lineage-chart", [...edges, ...dots], {
    margin: { ...LINEAGE_MARGIN, autoexpand: false },
    dragmode: false,
    xaxis: { visible: false, range: [0, width], fixedrange: true },
    yaxis: axis("", {
      tickvals: tops,
      ticktext: tops.map((_, generation) => String(generation)),
      ticklabelstandoff: 0,
      showgrid: false,
      range: [height, 0],
      fixedrange: true,
    }),
  });
}

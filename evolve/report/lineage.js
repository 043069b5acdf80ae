// The family tree: generations from left to right.

const MOST_NODES = 400;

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

/** Nodes are oldest first, so a parent comes before its children. A long line needs no recursion. */
function arrange(nodes) {
  const places = new Map(nodes.map(({ id }) => [id, { leaves: 0, x: 0 }]));
  for (const node of [...nodes].reverse()) {
    const place = places.get(node.id);
    place.leaves ||= 1;
    if (node.parent) places.get(node.parent).leaves += place.leaves;
  }
  const roots = { x: -1, free: 0 };
  for (const node of nodes) {
    const [place, parent] = [places.get(node.id), places.get(node.parent) ?? roots];
    Object.assign(place, { x: parent.x + 1, free: parent.free, y: parent.free + place.leaves / 2 });
    parent.free += place.leaves + (node.parent ? 0 : nodes.length / 25);
  }
  return places;
}

function branches(nodes, places, line) {
  const [x, y] = [[], []];
  for (const node of nodes.filter((node) => node.parent)) {
    const [from, to] = [places.get(node.parent), places.get(node.id)];
    x.push(from.x, from.x + 0.35, from.x + 0.65, to.x, null);
    y.push(from.y, from.y, to.y, to.y, null);
  }
  return { mode: "lines", x, y, line, hoverinfo: "skip", showlegend: false };
}

function drawLineage() {
  const nodes = prune();
  const places = arrange(nodes);
  const line = new Set(lineage(run.byId.get(run.best)));
  const kind = (node) => (node.time ? node.origin : hasFailed(node) ? "failed" : "not timed");
  const dots = ["not timed", "failed", ...ORIGINS].map((name) => {
    const own = nodes.filter((node) => kind(node) === name);
    const size = own.map((node) => (node.id === run.best ? 13 : line.has(node) || !node.parent ? 9 : 5.5));
    const symbol = { seed: "diamond", failed: "x", "not timed": "circle-open" }[name] ?? "circle";
    const tint = colour({ failed: "bad", "not timed": "muted" }[name] ?? name);
    const marker = { color: tint, size, symbol, opacity: 1, line: { width: name === "not timed" ? 1 : 0 } };
    return points(
      own,
      (node) => places.get(node.id).x,
      (node) => places.get(node.id).y,
      { name, marker },
    );
  });
  const seeds = nodes.filter((node) => !node.parent).slice(0, MOST_SEEDS);
  const names = {
    tickvals: seeds.map((seed) => places.get(seed.id).y),
    ticktext: seeds.map((seed) => label(seedName(seed))),
  };
  const depth = Math.max(...nodes.map((node) => places.get(node.id).x));
  const some = `These are the ${count(nodes.length)} best ranked with their ancestors, of ${count(run.candidates.length)}.`;
  $("lineage-note").textContent = nodes.length < run.candidates.length ? some : "";
  const edges = [
    branches(nodes, places, { color: `${colour("muted")}55`, width: 0.8 }),
    branches([...line], places, { color: colour("accent"), width: 2.5 }),
  ];
  return draw(
    "lineage-chart",
    [...edges, ...dots].filter((trace) => trace.x.length),
    {
      xaxis: axis("generation", {
        showgrid: false,
        tick0: 0,
        dtick: Math.ceil((depth + 1) / 15),
        range: [-0.2, depth + 0.4],
      }),
      yaxis: axis("", { automargin: true, showgrid: false, autorange: "reversed", ...names }),
    },
  );
}

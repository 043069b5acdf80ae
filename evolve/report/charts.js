// The charts of times. A point that stands for a candidate opens its page.

const MANY = 1000; // Points of one colour that are drawn at once. Zooming in brings the others.
const MOST_SEEDS = 12;

let plotlyStarted; // It takes a second, so it waits until a chart is in sight.

async function startPlotly() {
  const [textContent] = await unpack("plotly");
  document.head.append(Object.assign(document.createElement("script"), { textContent }));
}

function axis(title, more) {
  const line = { gridcolor: colour("rule"), zeroline: false, ticklabelstandoff: 6 };
  return { title: { text: title, font: { size: 11.5 } }, ...line, ...more };
}

const tickedAxis = (title, more) =>
  axis(title, { showgrid: false, ticks: "outside", tickcolor: colour("rule"), ...more });

async function draw(id, traces, layout) {
  const chart = $(id);
  const size = { width: chart.clientWidth, height: chart.clientHeight }; // It may be hidden after the wait.
  await (plotlyStarted ??= startPlotly());
  const look = {
    font: { family: colour("sans"), size: 11.5, color: colour("muted") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 66, r: 8, t: 30, b: 46 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: {
      bgcolor: colour("panel"),
      bordercolor: colour("rule"),
      font: { color: colour("ink") },
      align: "left",
    },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  const filled = traces.filter((trace) => trace.x.length);
  const config = { displayModeBar: false, showTips: false };
  await Plotly.react(chart, filled, { ...look, ...size, ...layout }, config);
  chart.removeAllListeners("plotly_click");
  chart.on("plotly_click", ({ points }) => {
    if (points[0].customdata) go(`#${points[0].customdata}`, chart);
  });
  chart.dataset.drawn = "true";
}

function describe(candidate) {
  const room = innerWidth < 600 ? 26 : 80; // A label must fit on one side of its point.
  const time = [candidate.measured, candidate.gpu && `on the ${candidate.gpu}`, candidate.standing];
  const lines = [time.filter(Boolean).join(" "), `${maker(candidate)}: ${candidate.gist}`];
  return [`<b>${label(candidate.id)}</b>`, ...lines.map((line) => label(shorten(line, room)))].join("<br>");
}

function points(candidates, x, y, more) {
  return {
    mode: "markers",
    x: candidates.map(x),
    y: candidates.map(y),
    customdata: candidates.map((candidate) => candidate.id),
    hovertext: candidates.map(describe),
    hoverinfo: "text",
    ...more,
  };
}

/** Dashed lines across the chart. Each is a value on the axis `along`, if known, and its label. */
function rules(along, lines, logarithmic = false) {
  const across = along === "y" ? "x" : "y";
  const known = lines.filter(([value]) => value);
  const domain = { [`${across}ref`]: `${across} domain` };
  const span = { ...domain, [`${across}0`]: 0, [`${across}1`]: 1 };
  const dashed = { type: "line", layer: "below", line: { color: colour("muted"), width: 1, dash: "3px,3px" } };
  const shapes = known.map(([value]) => ({ ...dashed, ...span, [`${along}0`]: value, [`${along}1`]: value }));
  const annotations = known.map(([value, text]) => ({
    text: label(text),
    showarrow: false,
    [along]: logarithmic ? Math.log10(value) : value,
    ...domain,
    [across]: 1,
    xanchor: along === "y" ? "right" : "center",
    yanchor: "bottom",
    bgcolor: colour("paper"),
    borderpad: 0,
    yshift: 1,
  }));
  return { shapes, annotations };
}

const baselineAndFloor = (along, logarithmic) =>
  rules(along, [[run.baseline, run.baselineName], [run.floor, "estimated floor"]], logarithmic);

/** The times worth telling apart: gains are small, and one bad kernel would flatten them all. */
function nearTheBest(timed) {
  const fastest = timed[0].time;
  const low = Math.min(fastest, run.floor ?? fastest, run.baseline);
  const typical = Math.min(timed[Math.floor(0.8 * (timed.length - 1))].time, 2 * fastest);
  const firstBest = run.gains.length ? run.byId.get(run.gains[0]).time : fastest;
  const high = Math.max(
    typical,
    1.01 * fastest,
    ...[run.baseline, firstBest].filter((us) => us < 2 * fastest),
  );
  return [low - 0.06 * (high - low), high + 0.08 * (high - low)];
}

function drawProgress() {
  const along = chosen("progress-axis");
  const minutes = along === "seconds" && run.end.seconds > 300;
  const x = (moment) => moment[along] / (minutes ? 60 : 1);
  const range = chosen("progress-range") === "near" ? nearTheBest(run.timed) : null;
  const fits = (candidate) => candidate.time && !(range && candidate.time > range[1]);
  const others = run.candidates.filter((candidate) => !fits(candidate) && candidate.standing !== "queued");
  const size = run.candidates.length > MANY ? 3.5 : 6;

  const traces = run.origins.map((origin) => {
    const own = run.timed.filter((candidate) => candidate.origin === origin && fits(candidate));
    const shape = origin === "seed" ? { symbol: "diamond", size: 8 } : { symbol: "circle", size };
    const marker = { ...shape, color: colour(originTint(origin)), opacity: 0.7, maxdisplayed: MANY };
    return points(own, x, (candidate) => candidate.time, { name: label(origin), marker });
  });
  const strips = [fastestSoFar(x), bestSoFar(x), ...offTheScale(others, x)];
  const thinned = traces.some((trace) => trace.x.length > MANY)
    ? " (drag to zoom in, and see every point)"
    : "";
  const title = along === "evaluations" ? "evaluations" : `wall time, ${minutes ? "minutes" : "seconds"}`;
  const scale = range ? { range } : { type: "log", autorange: true, minorloglabels: "complete" };
  const dtick = along === "evaluations" && run.end.evaluations < 10 ? 1 : undefined;
  return draw("progress-chart", [...traces, ...strips], {
    showlegend: true,
    xaxis: tickedAxis(title + thinned, { dtick }),
    yaxis: axis(label(`µs on the ${run.gpu}`), { domain: [0, others.length ? 0.86 : 1], ...scale }),
    yaxis2: axis("", { domain: [0.88, 1], type: "category", showgrid: false, fixedrange: true }),
    ...baselineAndFloor("y", !range),
  });
}

/** Those that were faster than all before them, and the last of them again at the run's end. */
function records(candidates) {
  const steps = [];
  for (const candidate of [...candidates].sort((a, b) => a.seconds - b.seconds)) {
    if (!steps.length || candidate.time < steps.at(-1).time) steps.push(candidate);
  }
  return steps.length ? [...steps, { ...steps.at(-1), ...run.end }] : [];
}

function fastestSoFar(x) {
  const steps = records(run.timed);
  const line = { shape: "hv", color: colour("accent"), width: 1, dash: "2px,2px" };
  const y = steps.map((step) => step.time);
  return { name: "fastest so far", mode: "lines", x: steps.map(x), y, line, hoverinfo: "skip" };
}

/** Each stands where it was found, since its confirmation may come much later. */
function bestSoFar(x) {
  const steps = records(run.gains.map((id) => run.byId.get(id)));
  const size = steps.map((_, index) => (index < steps.length - 1 ? 8 : 0));
  return points(steps, x, (step) => step.time, {
    name: "confirmed best",
    mode: "lines+markers",
    line: { shape: "hv", color: colour("accent"), width: 2 },
    marker: { size, opacity: 1, color: colour("accent"), line: { color: colour("paper"), width: 1 } },
  });
}

/** What has no place on the scale of times goes in rows above it. */
function offTheScale(candidates, x) {
  const row = (candidate) => (candidate.time ? "slower" : hasFailed(candidate) ? "failed" : "not run");
  const tint = (each) => (each.time ? originTint(each.origin) : hasFailed(each) ? "bad" : "muted");
  return [...new Set(candidates.map(tint))].map((name) => {
    const marker = { symbol: "line-ns", size: 9, opacity: 0.6, line: { color: colour(name), width: 1.5 } };
    const own = candidates.filter((candidate) => tint(candidate) === name);
    return points(own, x, row, { yaxis: "y2", showlegend: false, marker });
  });
}

function drawField() {
  const seeds = run.timed.filter((candidate) => candidate.origin === "seed").slice(0, MOST_SEEDS);
  const rows = run.timed.filter((candidate) => candidate.id === run.best || seeds.includes(candidate));
  const name = (row) => (row.origin === "seed" ? seedName(row) : `best, ${row.id}`);
  const symbol = (row) => (row.origin === "seed" ? "diamond" : "circle");
  const colours = rows.map((row) => colour(row.id === run.best ? "accent" : originTint("seed")));
  const fills = rows.map((row, index) => (isConfirmed(row) ? colours[index] : colour("paper")));
  const trace = points(
    rows,
    (row) => row.time,
    (_, index) => index,
    {
      mode: "markers+text",
      text: rows.map((row) => (row.time < 1000 ? row.time.toFixed(2) : count(Math.round(row.time)))),
      textposition: "top center",
      textfont: { color: colours },
      cliponaxis: false,
      marker: { color: fills, size: 8, symbol: rows.map(symbol), line: { color: colours, width: 1.2 } },
      error_x: { array: rows.map((row) => row.error), color: colour("muted"), thickness: 1, width: 3 },
    },
  );
  const ticks = { tickvals: rows.map((_, index) => index), ticktext: rows.map((row) => label(name(row))) };
  const times = [...rows.map((row) => row.time), run.baseline, run.floor ?? run.baseline];
  const [low, high] = [Math.min(...times), Math.max(...times)];
  const logarithmic = high > 10 * low;
  const [from, to] = logarithmic ? [low, high].map(Math.log10) : [0.995 * low, 1.005 * high];
  const range = [from - 0.1 * (to - from), to + 0.1 * (to - from)];
  return draw("field-chart", [trace], {
    showlegend: false,
    xaxis: tickedAxis("µs", { type: logarithmic ? "log" : "linear", range, nticks: 6, tickangle: 0 }),
    yaxis: axis("", { ...ticks, automargin: true, range: [rows.length - 0.4, -0.7], fixedrange: true }),
    ...baselineAndFloor("x", logarithmic),
  });
}

function drawSizes() {
  const x = run.sizes.map((size) => size.bytes / 1e6);
  const series = (name, key, tint) => ({
    name: label(name),
    mode: "lines+markers",
    x,
    y: run.sizes.map((size) => size[key]),
    text: run.sizes.map((size) => label(size.case)),
    hovertemplate: "%{text}<br>%{y:,.1f} GB/s<extra></extra>",
    line: { color: colour(tint), width: 2 },
  });
  const both = [series(run.baselineName, "baselineRate", "seed"), series("best", "rate", "accent")];
  return draw("sizes-chart", both, {
    xaxis: axis("MB moved", { type: "log", tickvals: x, tickformat: ".3~r", showgrid: false }),
    yaxis: axis("GB/s", { rangemode: "tozero", tickformat: ",~r" }),
    ...rules("y", [[run.peakRate, "the memory's peak"]]),
  });
}

/** A row for each case. Its label keeps the parameters that tell it from the others. */
function drawCases() {
  const parts = run.sizes.map((size) => size.case.split(/[;,] /));
  const varies = (part) => parts.length === 1 || parts.some((other) => !other.includes(part));
  const ticktext = parts.map((own) => label(shorten(own.filter(varies).join(", "), innerWidth < 600 ? 26 : 40)));
  const y = run.sizes.map((_, row) => row);
  const series = (name, key, tint) => ({
    name: label(name),
    mode: "markers",
    x: run.sizes.map((size) => size[key]),
    y,
    text: parts.map((own) => own.map(label).join("<br>")),
    hovertemplate: "%{text}<br><b>%{x:,.1f} µs</b><extra></extra>",
    marker: { color: colour(tint), size: 9 },
  });
  const both = [series(run.baselineName, "baselineTime", "seed"), series("best", "time", "accent")];
  return draw("sizes-chart", both, {
    xaxis: axis("µs", { type: "log", tickformat: ",~r", nticks: 5 }),
    yaxis: axis("", { tickvals: y, ticktext, range: [y.length - 0.5, -0.5], automargin: true }),
  });
}

const chosen = (id) => $(id).querySelector('[aria-pressed="true"]').value;

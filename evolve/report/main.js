// Start-up, and the list of candidates.

const CHARTS = {
  progress: drawProgress,
  field: drawField,
  sizes: () => (run.sweep ? drawSizes() : drawCases()),
  lineage: drawLineage,
};
const FIRST_ROWS = 25;
const view = { width: innerWidth };

const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting && entry.target.clientWidth)) {
    watcher.unobserve(target);
    CHARTS[target.id.replace("-chart", "")]();
  }
});

/** Each is drawn, or drawn again, once it is in sight. */
function drawCharts() {
  view.width = innerWidth;
  layOutLineage();
  for (const chart of document.querySelectorAll(".chart")) watcher.observe(chart);
}

const hasStatus = (candidate, status) =>
  status === "confirmed" ? isConfirmed(candidate) : status === (candidate.rank ? "ok" : candidate.standing);

function list(rows = FIRST_ROWS) {
  const [status, origin] = [$("status").value, $("origin").value];
  const words = $("search").value.trim().toLowerCase();
  const matches = run.candidates.filter(
    (each) =>
      (!status || hasStatus(each, status)) &&
      (!origin || origin === each.origin) &&
      `${each.id} ${maker(each)} ${each.gist}`.toLowerCase().includes(words),
  );
  const best = run.byId.get(run.best);
  const spending = run.candidates.some((each) => each.request?.tokens || each.request?.cost);
  const columns = [
    ["rank", "number", (each) => each.rank],
    ["id", "", (each) => link(each.id)],
    ["time", "number", (each) => each.measured],
    ["vs best", "number", (each) => change(best, each)],
    ["standing", "", standing],
    ["by", "name", maker],
    spending && ["tokens", "number", ({ request }) => request?.tokens > 0 && count(request.tokens)],
    spending && ["cost", "number", ({ request }) => request?.cost > 0 && dollars(request.cost)],
    ["note or reason", "wide", (each) => [each.remark, each.gist]],
  ].filter(Boolean);
  const more = element("button", {}, `Show more (${count(matches.length - rows)} left)`);
  more.onclick = () => list(4 * rows);
  const found = table(
    columns.map(([title]) => title),
    matches.slice(0, rows).map((each) => columns.map(([, , cell]) => cell(each))),
    (index) => columns[index][1],
  );
  const body = matches.length ? [found, matches.length > rows && more] : muted("No candidate matches.");
  $("list").replaceChildren(element("div", {}, body));
}

function listen() {
  for (const button of document.querySelectorAll(".switch button")) {
    button.onclick = () => {
      for (const other of button.parentNode.children) other.setAttribute("aria-pressed", other === button);
      drawProgress();
    };
  }
  for (const id of ["status", "origin", "search"]) $(id).oninput = () => list();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
  addEventListener("resize", () => {
    clearTimeout(view.resizing);
    view.resizing = setTimeout(() => view.width !== innerWidth && drawCharts(), 150);
  });
}

async function start() {
  const [overview] = await unpack("overview");
  const byId = new Map(overview.candidates.map((candidate) => [candidate.id, candidate]));
  const timed = overview.candidates.filter((candidate) => candidate.time);
  Object.assign(run, overview, { byId, timed, control: new RegExp(overview.control, "gu") });
  document.querySelectorAll("table").forEach(labelCells);
  list();
  listen();
  await startNavigation();
  drawCharts();
  document.body.dataset.ready = "true";
}

start();

// Start-up, the list of candidates, and the way between the overview and a candidate's page.

const CHARTS = { progress: drawProgress, field: drawField, sizes: drawSizes, lineage: drawLineage };
const FIRST_ROWS = 25;
const view = { title: document.title, scroll: 0, width: 0, id: null };

async function drawCharts() {
  if ($("overview").hidden) return void (view.width = 0);
  view.width = innerWidth;
  for (const [name, drawChart] of Object.entries(CHARTS)) {
    if ($(`${name}-chart`)) await drawChart();
  }
}

function list(rows = FIRST_ROWS) {
  const [status, origin] = [$("status").value, $("origin").value];
  const words = $("search").value.trim().toLowerCase();
  const matches = run.candidates.filter(
    (each) =>
      (!status || status === (each.rank ? "ok" : each.standing)) &&
      (!origin || origin === each.origin) &&
      `${each.id} ${maker(each)} ${each.gist}`.toLowerCase().includes(words),
  );
  const best = run.byId.get(run.best);
  const row = (each) => {
    const note = [each.remark, each.gist];
    return [each.rank, link(each.id), each.measured, change(best, each), standing(each), maker(each), note];
  };
  const columns = ["rank", "id", "time", "vs best", "standing", "by", "note, or why it failed"];
  const classes = ["number", "", "number", "number", "", "", "wide"];
  const more = element("button", {}, `Show more (${count(matches.length - rows)} left)`);
  more.onclick = () => list(4 * rows);
  const found = table(columns, matches.slice(0, rows).map(row), (index) => classes[index]);
  const body = matches.length ? [found, matches.length > rows && more] : muted("No candidate matches.");
  $("list").replaceChildren(element("div", {}, body));
}

async function navigate() {
  const address = location.hash;
  const [id, part] = address.slice(1).split("/");
  const candidate = run.byId.get(id);
  const page = candidate ? element("div", {}, await candidatePage(candidate, part)).children : [];
  if (address !== location.hash) return; // The reader has moved on meanwhile.
  const [from, position] = [view.id, scrollY];
  if (!from) view.scroll = position;
  view.id = candidate?.id;
  $("candidate").replaceChildren(...page);
  $("candidate").hidden = !candidate;
  $("overview").hidden = Boolean(candidate);
  document.title = candidate ? `${id} · ${view.title}` : view.title;
  if (!candidate) return showOverview(id && $(id), from);
  scrollTo(0, from === id ? position : 0);
  if (part) (document.querySelector(".cited") ?? $("tabs"))?.scrollIntoView({ block: /^L/.test(part) ? "center" : "start" });
}

async function showOverview(target, returning) {
  if (view.width !== innerWidth) await drawCharts();
  if (target) target.scrollIntoView();
  else if (returning) scrollTo(0, view.scroll);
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
  addEventListener("hashchange", navigate);
}

async function start() {
  const [overview] = await unpack("overview");
  const byId = new Map(overview.candidates.map((candidate) => [candidate.id, candidate]));
  Object.assign(run, overview, { byId, control: new RegExp(overview.control, "gu") });
  history.scrollRestoration = "manual";
  list();
  listen();
  await navigate();
  document.body.dataset.ready = "true";
}

start();

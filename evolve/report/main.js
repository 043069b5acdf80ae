// Start-up, the list of candidates, and the way between the overview and a candidate's page.

const CHARTS = {
  progress: drawProgress,
  field: drawField,
  sizes: () => (run.sweep ? drawSizes() : drawCases()),
  lineage: drawLineage,
};
const FIRST_ROWS = 25;
const view = { title: document.title, scroll: 0, width: innerWidth, id: null };

const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    CHARTS[target.id.replace("-chart", "")]();
  }
});

/** Each is drawn, or drawn again, once it is in sight. */
function drawCharts() {
  view.width = innerWidth;
  for (const chart of document.querySelectorAll(".chart")) watcher.observe(chart);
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
  const from = view.id;
  if (!from) view.scroll = scrollY;
  view.id = candidate?.id;
  $("candidate").replaceChildren(...page);
  $("candidate").hidden = !candidate;
  $("overview").hidden = Boolean(candidate);
  document.title = candidate ? `${id} · ${view.title}` : view.title;
  const cited = document.querySelector(".cited");
  const target = candidate ? part && $("tabs") : id && $(id);
  if (cited) cited.scrollIntoView({ block: "center" });
  else if (target) target.scrollIntoView();
  else scrollTo(0, from && !candidate ? view.scroll : 0);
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
  drawCharts();
  document.body.dataset.ready = "true";
}

start();

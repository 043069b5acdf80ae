// The way between the overview and the candidates' pages. Back and Forward return to a page as it was left.

const TITLE = document.title;
const MOST_VISITS = 100; // A browser's own history is no longer.
const MOST_MATCHES = 50;

/** For each entry of the history, by its key: the page's nodes, the scroll position and the focus. */
const visits = new Map();
const showing = { key: null };

function remember(focus) {
  if (!showing.key) return;
  visits.delete(showing.key);
  visits.set(showing.key, { nodes: [...$("candidate").children], title: document.title, scrollY, focus });
  if (visits.size > MOST_VISITS) visits.delete(visits.keys().next().value);
  showing.key = null;
}

/** `opener` is the link or the chart that gets the focus when the reader comes back. */
function go(address, opener) {
  remember(opener);
  history[address === location.hash ? "replaceState" : "pushState"](null, "", address);
  return navigate();
}

function focusOn(node) {
  if (node.tabIndex < 0 && node !== document.body) node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

/** With no nodes, the overview. */
function display(nodes, title) {
  $("candidate").replaceChildren(...nodes);
  $("candidate").hidden = !nodes.length;
  $("overview").hidden = nodes.length > 0;
  document.title = title;
  layOutLineage();
}

function noSuchCandidate(start, matches) {
  const several = `${count(matches.length)} candidates have an id that starts with “${start}”.`;
  const links = matches.slice(0, MOST_MATCHES).map((match) => link(match.id));
  return element(
    "section",
    {},
    element("h1", {}, matches.length ? several : `This run has no candidate “${shorten(start, 40)}”.`),
    chips(links),
    element("p", {}, element("a", { href: "#candidates" }, "See all the candidates")),
  );
}

/** As in the terminal, the first few characters of an id will do, in either case. */
async function pageOf(id, part) {
  const start = id.replaceAll("%20", " ").trim().toLowerCase();
  const matches = run.candidates.filter((candidate) => candidate.id.startsWith(start));
  if (matches.length !== 1) return { nodes: [noSuchCandidate(start, matches)], title: TITLE };
  const nodes = [...element("div", {}, await candidatePage(matches[0], part)).children];
  return { nodes, title: `${matches[0].id} · ${TITLE}` };
}

async function navigate() {
  if (!history.state) history.replaceState({ key: Math.random().toString(36) }, "");
  const { key } = history.state;
  const visit = visits.get(key);
  if (visit) {
    display(visit.nodes, visit.title);
    if (visit.focus) focusOn(visit.focus);
    scrollTo(0, visit.scrollY);
  } else {
    const [id, part] = location.hash.slice(1).split("/");
    const isOverview = !id || $("overview").contains($(id));
    const { nodes, title } = isOverview ? { nodes: [], title: TITLE } : await pageOf(id, part);
    if (key !== history.state?.key) return; // The reader has moved on meanwhile.
    display(nodes, title);
    const cited = document.querySelector(".cited");
    const target = isOverview ? $(id || "headline") : part && document.querySelector(".tabs [aria-current]");
    if (id) focusOn(cited || target || $("candidate").querySelector("h1"));
    if (cited) cited.scrollIntoView({ block: "center" });
    else if (id && target) target.scrollIntoView();
    else scrollTo(0, 0);
  }
  showing.key = key;
}

function startNavigation() {
  history.scrollRestoration = "manual";
  addEventListener("click", (event) => {
    const anchor = event.target.closest('a[href^="#"]');
    if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(anchor.getAttribute("href"), anchor);
  });
  addEventListener("popstate", () => {
    remember(document.activeElement);
    navigate();
  });
  return navigate();
}

// The list of episodes with its filters, and the chosen one beside it.

const OUTCOMES = ["right", "wrong", "truncated", "failed"];
const PANES = ["conversation", "tokens", "tree"];
const listing = { key: null, rows: [], cursor: "", busy: false, tree: null, treeKey: null };

function filters() {
  const { run = "0", only = "", env = "", outcome = "", text = "" } = place();
  return { run, only, env, outcome, text };
}

function filterBar() {
  const { run, only, env, outcome, text } = filters();
  const set = (name) => (value) => go({ [name]: value, file: "", line: "", leaf: "" });
  const options = (any, names, label = String) => [["", any], ...names.map((name) => [name, label(name)])];
  let timer;
  const typed = (event) => {
    clearTimeout(timer);
    timer = setTimeout(() => set("text")(event.target.value), 250);
  };
  return [
    choice("Step", options("all steps", runs[run].files, fileLabel), only, set("only")),
    choice("Outcome", options("any outcome", OUTCOMES), outcome, set("outcome")),
    runs[run].envs.length > 0 && choice("Environment", options("any environment", runs[run].envs), env, set("env")),
    el("input", { type: "search", placeholder: "Text in the episode  ( / )", "aria-label": "Text", value: text, oninput: typed }),
  ];
}

function episodeRow(row) {
  const { file, line, leaf } = row;
  const follow = (event) => event.currentTarget.setAttribute("href", link({ file, line, leaf }));
  return el(
    "a.row",
    { href: link({ file, line, leaf }), "data-key": `${file}:${line}:${leaf}`, onclick: follow },
    el("div", null, badge(row.outcome), el("b", null, number(row.reward)), el("span.facts", null, `${fileLabel(file)} · ${row.task}`)),
    el("div.line", null, row.prompt),
    el("div.line.reply", null, row.reply || "(nothing)"),
  );
}

async function loadMore() {
  const [key, list] = [listing.key, document.querySelector(".list")];
  if (listing.busy || listing.cursor == null) return;
  listing.busy = true;
  const wanted = listing.rows.length + 40;
  try {
    while (listing.cursor != null && listing.rows.length < wanted) {
      const page = await load("episodes", { ...filters(), cursor: listing.cursor });
      // The address changes a moment before the list hears of it.
      if (key !== listing.key || key !== JSON.stringify(filters()) || !list.isConnected) return;
      listing.cursor = page.cursor;
      listing.rows = listing.rows.concat(page.rows);
      page.rows.forEach((row) => list.lastChild.before(episodeRow(row)));
      if (!place().file && listing.rows.length) {
        const { file, line, leaf } = listing.rows[0];
        location.replace(link({ file, line, leaf }));
      }
    }
  } finally {
    if (key === listing.key) listing.busy = false;
  }
  const cut = runs[filters().run].cut ? " This file holds only some of the run's." : "";
  const count = `${number(listing.rows.length)} episode${listing.rows.length === 1 ? "" : "s"}`;
  fill(list.lastChild, listing.cursor == null ? `${count}.${cut}` : "Looking…");
}

function markRow() {
  const { file, line, leaf } = place();
  for (const row of document.querySelectorAll(".list .row")) {
    const here = row.dataset.key === `${file}:${line}:${leaf}`;
    row.setAttribute("aria-current", here);
    if (here) row.scrollIntoView({ block: "nearest" });
  }
}

async function showDetail(detail) {
  const { run = "0", file, line, leaf: asked, pane: named, shade } = place();
  if (!file) return fill(detail);
  const [key, address] = [`${run}:${file}:${line}`, location.hash];
  const same = key === listing.treeKey;
  const tree = same ? listing.tree : await load("tree", { run, file, line });
  if (address !== location.hash) return;
  Object.assign(listing, { tree, treeKey: key });
  const leaf = tree.turns[Number(asked)] ? Number(asked) : tree.leaves[0];
  const pane = PANES.includes(named) ? named : PANES[0];
  const views = {
    conversation: () => conversation(tree, leaf),
    tokens: () => tokenView(tree, leaf, shade in SHADES ? shade : "log-probability"),
    tree: () => treeView(tree, leaf),
  };
  const dot = (at, n) => {
    const about = { title: `episode ${n + 1}`, "aria-current": at === leaf };
    return el(`a.dot.${tree.turns[at].outcome}`, { href: link({ leaf: at }), ...about });
  };
  const was = same && detail.querySelector(".canvas");
  const scrolled = was && { left: was.scrollLeft, top: was.scrollTop };
  fill(
    detail,
    el("div.heading", null, el("h2", null, `Task ${tree.task}`), el("span.facts", null, fileLabel(file)),
      el("span.dots", null, tree.leaves.length > 1 && tree.leaves.slice(0, 64).map(dot)), tabs("pane", PANES, pane)),
    leaf == null ? note("Nothing was played.") : views[pane](),
  );
  if (scrolled) detail.querySelector(".canvas")?.scrollTo(scrolled);
  else [...detail.querySelectorAll(".node.chosen")].at(-1)?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function showNewest() {
  listing.key = null;
  following.status = "";
  if (place().file) go({ file: "", line: "", leaf: "" });
  else show();
}

function refreshFilters() {
  const bar = document.querySelector(".filters");
  if (bar && !bar.contains(document.activeElement)) fill(bar, filterBar());
}

async function showEpisodes(main) {
  if (!main.querySelector(".list")) {
    const side = el("aside", null, el("div.filters"), el("div.list"));
    fill(main, el("div.split", null, side, el("article.detail")));
    listing.key = null;
  }
  refreshFilters();
  const key = JSON.stringify(filters());
  let loading;
  if (key !== listing.key) {
    Object.assign(listing, { key, rows: [], cursor: "", busy: false, treeKey: null });
    const near = ({ target }) => target.scrollHeight - target.scrollTop < 2000 && loadMore();
    main.querySelector(".list").replaceWith(el("div.list", { onscroll: near }, note("Looking…")));
    loading = loadMore();
  } else if (!place().file && listing.rows.length) return moveInList(0);
  await Promise.all([loading, showDetail(main.querySelector(".detail"))]);
  markRow();
}

function moveInList(by) {
  const { file, line, leaf } = place();
  const inTree = (row) => row.file === file && row.line === Number(line);
  const exact = listing.rows.findIndex((row) => inTree(row) && row.leaf === Number(leaf));
  const at = (exact < 0 ? listing.rows.findIndex(inTree) : exact) + by;
  if (at > listing.rows.length - 10) loadMore();
  const row = listing.rows[Math.max(0, at)];
  if (row) go({ file: row.file, line: row.line, leaf: row.leaf });
}

function moveInSteps(by) {
  const { files } = runs[filters().run];
  const only = files[files.indexOf(place().only ?? place().file) - by];
  if (only) go({ only, file: "", line: "", leaf: "" });
}

// The frame: which view is shown, the keys, the theme, and following a live run.

const VIEWS = { curves: showCurves, episodes: showEpisodes, changes: showChanges };
const [header, main, help] = ["header", "main", "dialog"].map((tag) => document.querySelector(tag));
const following = { stamp: "", status: "" };

function view() {
  const trained = runs.some((run) => run.metrics.length || run.evaluations.length);
  return Object.hasOwn(VIEWS, place().view) ? place().view : trained ? "curves" : "episodes";
}

function switchTheme() {
  const dark = getComputedStyle(document.documentElement).colorScheme === "dark";
  document.documentElement.dataset.theme = dark ? "light" : "dark";
  try {
    localStorage.theme = document.documentElement.dataset.theme;
  } catch {} // A page that is a file may have no storage.
}

const latestStep = (row) => ("sft_step" in row ? `supervised step ${row.sft_step}` : `step ${row.step}`);

function showHeader() {
  const run = runs[place().run ?? 0];
  const pick = (number) => go({ run: number, only: "", env: "", file: "", before: "", after: "" });
  document.title = `${visible(run.name)} · ramet`;
  fill(
    header,
    el("b.brand", null, "ramet"),
    runs.length > 1 ? choice("Run", runs.map(({ name }, n) => [n, name]), place().run ?? 0, pick) : el("span.name", null, run.name),
    tabs("view", Object.keys(VIEWS), view()),
    el("span.facts.status", null, following.status === "lost" ? "The server has stopped." : run.metrics.length > 0 && latestStep(run.metrics.at(-1))),
    following.status === "new" && view() === "episodes" && el("button", { onclick: showNewest }, "Show new episodes"),
    el("button", { onclick: switchTheme }, "Light / dark"),
    el("button", { onclick: () => help.showModal() }, "Keys"),
  );
}

async function show() {
  if (!runs[place().run ?? 0]) return go({ run: "" });
  showHeader();
  try {
    await VIEWS[view()](main);
  } catch (error) {
    fill(main.querySelector(".detail") ?? main, note(error.message));
  }
}

async function follow() {
  try {
    const found = await load("runs", { stamp: following.stamp });
    const first = !runs.length;
    if (following.status === "lost") following.status = "";
    if (found.runs) {
      [runs, following.stamp, changes.key] = [found.runs, found.stamp, null];
      // A list that someone is reading does not move under them.
      const reading = !first && view() === "episodes" && listing.rows.length > 0;
      following.status = reading ? "new" : "";
      if (!reading) listing.key = null;
      await (reading ? refreshFilters() : show());
    }
  } catch {
    following.status = "lost";
  }
  if (runs.length && !header.contains(document.activeElement)) showHeader();
  if (!stored) setTimeout(follow, 1500);
}

const move = (by) => () => ({ episodes: moveInList, changes: moveInChanges })[view()]?.(by);
const pane = (name) => () => go({ view: "episodes", pane: name });

function nextShade() {
  const names = Object.keys(SHADES);
  const now = names.indexOf(place().shade ?? names[0]) + (place().pane === "tokens");
  go({ view: "episodes", pane: "tokens", shade: names[now % names.length] });
}

const KEYS = [
  ["1", "Curves", () => go({ view: "curves" })],
  ["2", "Episodes", () => go({ view: "episodes" })],
  ["3", "Changes", () => go({ view: "changes" })],
  ["j", "The next episode or task", move(1)],
  ["k", "The one before", move(-1)],
  ["]", "A later step", () => moveInSteps(1)],
  ["[", "An earlier step", () => moveInSteps(-1)],
  ["c", "The conversation", pane("conversation")],
  ["s", "The tokens, and their next shading", nextShade],
  ["t", "The tree", pane("tree")],
  ["/", "Filter by text", () => document.querySelector("input")?.focus()],
  ["d", "Light or dark", switchTheme],
  ["?", "These keys", () => help.showModal()],
];

addEventListener("keydown", (event) => {
  if (event.target.matches("input")) return ["Escape", "Enter"].includes(event.key) && event.target.blur();
  const action = KEYS.find(([key]) => key === event.key)?.[2];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  document.activeElement.blur();
  action();
});
addEventListener("hashchange", show);
help.addEventListener("click", () => help.close());
fill(help, table(null, KEYS.map(([key, about]) => [el("kbd", null, key), about])), note("The address is a link to what is shown."));
try {
  if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
} catch {}
follow();

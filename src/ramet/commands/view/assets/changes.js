// Two evaluations of the same tasks: which were gained and lost, and one of them side by side.

const changes = { key: null, pairs: [] };
const KINDS = ["gained", "lost", "still wrong", "still right"];

function evaluations() {
  return runs.flatMap((run, number) => {
    const names = run.files.filter((name) => /^(eval|validation)/.test(name)).reverse();
    return names.map((name) => [`${number}/${name}`, `${runs.length > 1 ? `${run.name}, ` : ""}${fileLabel(name)}`]);
  });
}

const fileOf = (key) => ({ run: key.split("/")[0], file: key.split("/")[1] });

function kindOf(before, after) {
  if (after === before) return after > 0 ? "still right" : "still wrong";
  return after > before ? "gained" : "lost";
}

async function paired(first, second) {
  const [before, after] = await Promise.all([first, second].map((key) => load("tasks", fileOf(key))));
  const earlier = new Map(before.filter((row) => row.success != null).map((row) => [row.task, row]));
  return after
    .filter((row) => row.success != null && earlier.has(row.task))
    .map((row) => ({ before: earlier.get(row.task), after: row, kind: kindOf(earlier.get(row.task).success, row.success) }));
}

function ofKind() {
  const usual = KINDS.find((kind) => changes.pairs.some((pair) => pair.kind === kind));
  const kind = place().kind ?? usual;
  const pairs = changes.pairs.filter((pair) => pair.kind === kind);
  return { kind, pairs, at: Math.max(0, pairs.findIndex((pair) => pair.after.task === place().task)) };
}

async function showChanges(main) {
  const all = evaluations();
  if (all.length < 2) return fill(main, el("div.page", null, note("This needs two evaluations: of one run before and after training, or of two runs.")));
  const own = all.filter(([key]) => key.startsWith(`${place().run ?? 0}/eval`));
  const usual = own.length > 1 ? own : all;
  const { before = usual[0][0], after = usual.at(-1)[0] } = place();
  const address = location.hash;
  if (changes.key !== `${before} ${after}`) Object.assign(changes, { pairs: await paired(before, after), key: `${before} ${after}` });
  const { kind, pairs, at } = ofKind();
  const sides = Object.entries({ before, after }).map(async ([side, key]) => {
    const where = { ...fileOf(key), line: pairs[at]?.[side].line };
    if (!where.line) return null;
    const tree = await load("tree", where);
    const href = link({ view: "episodes", ...where, only: where.file, leaf: tree.leaves[0] });
    const title = el("h2", null, el("a", { href }, all.find(([each]) => each === key)[1]));
    return el("div", null, title, conversation(tree, tree.leaves[0]));
  });
  const shown = await Promise.all(sides);
  if (address !== location.hash) return;

  const count = (name) => changes.pairs.filter((pair) => pair.kind === name).length;
  const tab = (name) => el("a", { href: link({ kind: name, task: "" }), "aria-current": name === kind }, `${count(name)} ${name}`);
  const row = ({ before, after }, n) =>
    el("a.row", { href: link({ task: after.task }), "aria-current": n === at },
      el("div", null, el("b", null, after.task), el("span.facts", null, `${percent(before.success)} → ${percent(after.success)}`)),
      el("div.line", null, after.prompt));
  const labelled = (side) => all.map(([key, label]) => [key, `${side}: ${label}`]);
  const first = Math.max(0, at - 500);
  const top = main.querySelector(".tasks")?.scrollTop ?? 0;
  fill(main, el("div.split", null,
    el("aside", null,
      el("div.compared", null, choice("Before", labelled("Before"), before, (key) => go({ before: key })),
        choice("After", labelled("After"), after, (key) => go({ after: key })), el("nav.tabs", null, KINDS.map(tab))),
      el("div.tasks", null, pairs.slice(first, at + 500).map((pair, n) => row(pair, first + n)), !pairs.length && note("None."))),
    el("article.detail.sides", null, shown)));
  main.querySelector(".tasks").scrollTop = top;
  main.querySelector('.row[aria-current="true"]')?.scrollIntoView({ block: "nearest" });
}

function moveInChanges(by) {
  const { pairs, at } = ofKind();
  if (pairs[at + by]) go({ task: pairs[at + by].after.task });
}

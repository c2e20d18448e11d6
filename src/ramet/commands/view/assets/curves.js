// The curves of every run, laid over each other, and the settings in which the runs differ.

const CURVES = [
  ["Success", (row) => row.success, percent, true],
  ["Reward", (row) => row.reward, number, true],
  ["Entropy, nats a token", (row) => row.entropy],
  ["Entropy, estimated from the samples", (row) => row.entropy_estimate],
  ["KL from the starting model", (row) => row.kl],
  ["KL of the update from the sampler", (row) => row.update_kl],
  ["Length, tokens an episode", (row) => row.episode_tokens],
  ["Speed, tokens a second", (row) => row.tokens_sampled / row.seconds],
  ["Gradient norm", (row) => row.grad_norm],
  ["Loss", (row) => row.loss],
  ["Log-probability gap", (row) => row.logprob_gap],
  ["Critic's explained variance", (row) => row.explained_variance],
  ["Staleness, steps", (row) => row.staleness],
];
const PLOT = { width: 420, height: 210, left: 54, right: 14, top: 10, bottom: 26 };
const colourOf = (run) => ({ "--run": `var(--run-${run % 6})` });
const swatch = (run) => el("span.swatch", { style: colourOf(run) });

function ticks(low, high, whole) {
  const rough = (high - low) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(unit * [1, 2, 5, 10].find((n) => n * unit >= rough), whole ? 1 : 0);
  const [first, last] = [Math.floor(low / gap), Math.ceil(high / gap)];
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * gap);
}

// A long run is drawn as the means of equal stretches.
function thinned(points) {
  const size = Math.ceil(points.length / 400);
  return Array.from({ length: Math.ceil(points.length / size) }, (_, n) => {
    const some = points.slice(n * size, (n + 1) * size);
    return [some.at(-1)[0], mean(some.map(([, value]) => value))];
  });
}

function chart([title, read, shown = number, evaluated]) {
  const pointsOf = (rows) =>
    rows.map((row) => [row.step, read(row)]).filter(([, value]) => Number.isFinite(value));
  const lines = runs.map((run) => thinned(pointsOf(run.metrics)));
  const heldOut = (run) => run.evaluations.filter((row) => evaluated && row.set === "eval");
  const dots = runs.map((run) => pointsOf(heldOut(run)));
  const all = [...lines, ...dots].flat();
  if (!all.length) return null;

  const values = all.map(([, value]) => value);
  const [low, high] = [-most(values.map((value) => -value), 0), most(values, 0)];
  const levels = ticks(low, high > low ? high : low + 1);
  const last = most(all.map(([step]) => step), 1);
  const { width, height, left, right, top, bottom } = PLOT;
  const x = (step) => left + ((width - left - right) * step) / last;
  const y = (value) =>
    top + ((height - top - bottom) * (levels.at(-1) - value)) / (levels.at(-1) - levels[0]);

  const readout = el("span.readout");
  const marker = svg("line.marker", { y1: top, y2: height - bottom, visibility: "hidden" });
  const nearest = (points, step) =>
    points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a), points[0]);
  const tell = (step) => {
    const each = lines.map((line, run) => line.length > 0 && [swatch(run), shown(nearest(line, step)[1])]);
    fill(readout, `step ${step}`, each);
  };
  const stepAt = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const across = ((event.clientX - box.left) / box.width) * width - left;
    return Math.min(last, Math.max(1, Math.round((across * last) / (width - left - right))));
  };
  tell(last);

  const events = {
    onmousemove(event) {
      tell(stepAt(event));
      build(marker, [], { x1: x(stepAt(event)), x2: x(stepAt(event)), visibility: "visible" }, []);
    },
    onmouseleave() {
      tell(last);
      marker.setAttribute("visibility", "hidden");
    },
    onclick(event) {
      const name = `step-${String(stepAt(event)).padStart(6, "0")}`;
      const only = runs[place().run ?? 0].files.includes(name) ? name : "";
      go({ view: "episodes", only, file: "" });
    },
  };
  const drawing = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title, ...events },
    levels.map((level) => [
      svg("line.grid", { x1: left, x2: width - right, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 7, y: y(level) + 4, "text-anchor": "end" }, shown(level)),
    ]),
    ticks(0, last, true)
      .filter((step) => step <= last)
      .map((step) => svg("text", { x: x(step), y: height - 8, "text-anchor": "middle" }, step)),
    marker,
    lines.map((line, run) => {
      const points = [...line, ...line.slice(-1)].map(([step, value]) => `${x(step)},${y(value)}`);
      return svg("polyline", { points: points.join(" "), style: colourOf(run) });
    }),
    dots.map((own, run) =>
      own.map(([step, value]) => {
        const tip = svg("title", null, `held out, step ${step}: ${shown(value)}`);
        return svg("circle", { cx: x(step), cy: y(value), r: 4.5, style: colourOf(run) }, tip);
      }),
    ),
  );
  return el("figure.card", null, el("figcaption", null, el("b", null, title), readout), drawing);
}

function runsTable() {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const differing = keys.filter((key) => new Set(runs.map((run) => run.settings[key])).size > 1);
  const setting = (key) => (run) => run.settings[key]?.replace(/^"|"$/g, "") ?? "–";
  const success = (run) => {
    const found = run.evaluations.filter((row) => row.set === "eval").map((row) => row.success);
    const ends = found.length > 1 ? [found[0], found.at(-1)] : found;
    return ends.length ? `${ends.map(percent).join(" → ")} held out` : percent(run.summary.success);
  };
  const state = (run) => run.summary.ended ?? ("out" in run.summary ? "finished" : "not finished");
  const rows = [
    ["success", success],
    ["steps", (run) => `${run.metrics.length || "none"}, ${state(run)}`],
    ...[...new Set(["model", ...differing])].map((key) => [key, setting(key)]),
  ].map(([name, read]) => [name, ...runs.map(read)]);
  const more = rows.splice(rows.length > 9 ? 7 : 9);
  const header = ["", ...runs.map((run, n) => [swatch(n), run.name])];
  const run = runs[place().run ?? 0];
  const all = table(null, Object.keys(run.settings).map((key) => [key, setting(key)(run)]));
  return el(
    "section.card.runs",
    null,
    table(header, rows),
    more.length > 0 && el("details", null, el("summary", null, `${more.length} more settings differ`), table(header, more)),
    el("details", null, el("summary", null, `All settings of ${run.name}`), all),
  );
}

function showCurves(main) {
  const charts = CURVES.map(chart).filter(Boolean);
  const about = charts.length
    ? "Lines are training samples, and rings are held-out tasks. Click a step to read its episodes."
    : "There are no training steps to draw.";
  const opened = [...main.querySelectorAll(".runs details")].map((each) => each.open);
  const top = main.firstChild?.scrollTop ?? 0;
  fill(main, el("div.page", null, runsTable(), note(about), el("div.charts", null, charts)));
  // A live run is drawn again at every step.
  main.querySelectorAll("details").forEach((each, n) => (each.open = opened[n]));
  main.firstChild.scrollTop = top;
}

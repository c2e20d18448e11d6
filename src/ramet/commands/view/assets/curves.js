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

const supervisedSteps = (run) => run.metrics.filter((row) => "sft_step" in row).length;
const heldOut = (run) => run.evaluations.filter((row) => ["eval", "eval_sft"].includes(row.set));
const successOf = (row) =>
  percent(row.success) + ("success_low" in row ? ` (${percent(row.success_low)} to ${percent(row.success_high)})` : "");

// RL's steps count up from 1, and the supervised steps before them count up to 0.
function placeOf(row, supervised) {
  if ("sft_step" in row) return row.sft_step - supervised;
  return row.step === 0 && row.set === "eval" ? -supervised : row.step;
}

function stepsOf(run) {
  const supervised = supervisedSteps(run);
  const steps = run.metrics.length - supervised;
  return supervised ? `${supervised} supervised and ${steps} RL` : steps || "none";
}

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
  const pointsOf = (rows, before) =>
    rows.map((row) => [placeOf(row, before), read(row), row]).filter(([, value]) => Number.isFinite(value));
  const lines = runs.map((run) => thinned(pointsOf(run.metrics, supervisedSteps(run))));
  const dots = runs.map((run) => pointsOf(evaluated ? heldOut(run) : [], supervisedSteps(run)));
  const withInterval = ([, , row]) => title === "Success" && "success_low" in row;
  const all = [...lines, ...dots].flat();
  if (!all.length) return null;

  const values = [...all.map(([, value]) => value), ...dots.flat().filter(withInterval).map(([, , row]) => row.success_high)];
  const [low, high] = [-most(values.map((value) => -value), 0), most(values, 0)];
  const levels = ticks(low, high > low ? high : low + 1);
  const last = most(all.map(([step]) => step), 1);
  const { width, height, left, right, top, bottom } = PLOT;
  // The supervised phase stands left of step 0, on a scale of its own, as its steps are quicker.
  const first = most(all.map(([step]) => -step), 0);
  const zero = left + (first ? (width - left - right) * (all.some(([step]) => step > 0) ? 0.35 : 1) : 0);
  const x = (step) => zero + (step < 0 ? ((zero - left) * step) / first : ((width - right - zero) * step) / last);
  const y = (value) =>
    top + ((height - top - bottom) * (levels.at(-1) - value)) / (levels.at(-1) - levels[0]);

  const readout = el("span.readout");
  const marker = svg("line.marker", { y1: top, y2: height - bottom, visibility: "hidden" });
  const nearest = (points, step) =>
    points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a), points[0]);
  const tell = (step) => {
    const each = lines.map((line, run) => line.length > 0 && [swatch(run), shown(nearest(line, step)[1])]);
    fill(readout, step > 0 ? `step ${step}` : "supervised", each);
  };
  const stepAt = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const across = ((event.clientX - box.left) / box.width) * width - zero;
    if (first && across < 0) return Math.max(-first, Math.round((across * first) / (zero - left)));
    return Math.min(last, Math.max(1, Math.round((across * last) / (width - right - zero || 1))));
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
    first > 0 && [
      svg("rect.supervised", { x: left, y: top, width: zero - left, height: height - top - bottom }),
      svg("text", { x: (left + zero) / 2, y: height - 8, "text-anchor": "middle" }, "supervised"),
    ],
    levels.map((level) => [
      svg("line.grid", { x1: left, x2: width - right, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 7, y: y(level) + 4, "text-anchor": "end" }, shown(level)),
    ]),
    ticks(0, last, true)
      .filter((step) => step <= last && (!step || x(step) > zero))
      .map((step) => svg("text", { x: x(step), y: height - 8, "text-anchor": "middle" }, step)),
    marker,
    lines.map((line, run) => {
      const points = [...line, ...line.slice(-1)].map(([step, value]) => `${x(step)},${y(value)}`);
      return svg("polyline", { points: points.join(" "), style: colourOf(run) });
    }),
    dots.map((own, run) =>
      own.map((dot) => {
        const [step, value, row] = dot;
        const when = row.set === "eval_sft" ? "after the supervised phase" : `step ${row.step}`;
        const tip = svg("title", null, `held out, ${when}: ${withInterval(dot) ? successOf(row) : shown(value)}`);
        const ends = { x1: x(step), x2: x(step), y1: y(row.success_low), y2: y(row.success_high) };
        return [
          withInterval(dot) && svg("line.interval", { ...ends, style: colourOf(run) }),
          svg("circle", { cx: x(step), cy: y(value), r: 4.5, style: colourOf(run) }, tip),
        ];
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
    const stages = heldOut(run).filter((row, n, all) => row.step === 0 || n === all.length - 1);
    return stages.length ? `${stages.map(successOf).join(" → ")} held out` : percent(run.summary.success);
  };
  const state = (run) => run.summary.ended ?? ("out" in run.summary ? "finished" : "not finished");
  const rows = [
    ["success", success],
    ["steps", (run) => `${stepsOf(run)}, ${state(run)}`],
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
    ? "Lines are training samples, and rings are held-out tasks, with 95% intervals. Click a step to read its episodes."
    : "There are no training steps to draw.";
  const opened = [...main.querySelectorAll(".runs details")].map((each) => each.open);
  const top = main.firstChild?.scrollTop ?? 0;
  fill(main, el("div.page", null, runsTable(), note(about), el("div.charts", null, charts)));
  // A live run is drawn again at every step.
  main.querySelectorAll("details").forEach((each, n) => (each.open = opened[n]));
  main.firstChild.scrollTop = top;
}

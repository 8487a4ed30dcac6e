// The summary, the warnings and the charts. Data only ever enters the page as text nodes.

const runs = JSON.parse(document.getElementById("data").textContent);
const several = runs.length > 1;
const COLORS = ["#2f6fed", "#ea7a1c", "#1fa06b", "#a35bd8", "#dc4c5a", "#16a5ba", "#a38a1c", "#8791a3"];
const DASHES = [[], [6, 4], [2, 3], [10, 3, 2, 3]];
const byId = (id) => document.getElementById(id);
const color = (index) => COLORS[index % COLORS.length];
const theme = (name) => () => getComputedStyle(document.body).getPropertyValue(name);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter(Boolean));
  return node;
}

function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return Number(value.toPrecision(2)).toExponential();
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(3)));
}
const percent = (value) => (value == null ? "–" : `${number(100 * value)}%`);
const duration = (s) => (s < 120 ? `${number(s)} s` : s < 7200 ? `${number(s / 60)} min` : `${number(s / 3600)} h`);
const namesLike = (pattern, among = runs) =>
  [...new Set(among.flatMap((run) => Object.keys(run.curves)))].filter((name) => pattern.test(name));

// A metric of a run as [steps, values], or null.
function curve(run, name) {
  const found = run.curves[name];
  return found ? [found.steps ?? found.values.map((_, index) => found.first + index), found.values] : null;
}

// A trailing mean. Validation and rare events are left as measured.
function smooth([steps, values], name = "") {
  const span = Number(byId("smoothing").value);
  if (span === 1 || /^val-|^reward\/(failures|timeouts)$/.test(name)) return [steps, values];
  const sums = [0], counts = [0];
  let tail = 0;
  return [steps, values.map((value, index) => {
    sums.push(sums[index] + (value ?? 0));
    counts.push(counts[index] + (value != null));
    while (steps[tail] <= steps[index] - span) tail++;
    return value == null ? null : (sums[index + 1] - sums[tail]) / (counts[index + 1] - counts[tail]);
  })];
}

function showSummary() {
  document.title = byId("title").textContent = several ? `${runs.length} runs` : runs[0].name;
  runs.forEach((run, index) => {
    const tile = (label, text) => element("div", "", element("span", "note", label), element("b", "", text));
    const change = (label, name, format = number) => {
      const values = curve(run, name)?.[1] ?? [];
      return values.length && tile(label, (values.length > 1 ? [values[0], values.at(-1)] : values).map(format).join(" → "));
    };
    const swatch = element("span", "swatch");
    swatch.style.background = color(index);
    const validation = namesLike(/^val-core\/.*\/mean@\d+$/, [run]).slice(0, 3).map((name) =>
      change(`Validation, ${name.slice(9).replace(/\/mean@\d+$/, "")}`, name, name.includes("/acc/") ? percent : number));
    byId("summary").append(element("div", "card run",
      several && element("h3", "", swatch, run.name),
      ...validation,
      change("Reward", "sampling/score_mean"),
      change("Answer length", "response_length/mean"),
      change("Entropy", "actor/entropy"),
      tile("Steps", `${number(run.lastStep)} in ${duration(run.seconds)}`)));
    for (const { step, message } of run.warnings) {
      const where = [several && run.name, step ? `Step ${step}` : "At the start"].filter(Boolean).join(" · ");
      byId("warnings").append(element("p", "warning", element("b", "", `${where}: `), message));
    }
  });
  const notes = runs.filter((run) => run.curvesNote).map((run) => (several ? `${run.name}: ` : "") + run.curvesNote);
  byId("curves-note").textContent = notes.join(" ") || "Drag to zoom, double-click to reset.";
}

const plots = [];
const resizer = new ResizeObserver(() => requestAnimationFrame(() =>
  plots.forEach((plot) => plot.setSize({ width: plot.root.clientWidth, height: plot.height }))));

// `shown` holds the values for the legend, where they are not those drawn.
function plot(parent, title, note, data, series, { format = number, fromZero = false, pad = 0, shown = data } = {}) {
  const card = element("div", "card", element("h3", "", title), element("p", "note", note));
  byId(parent).append(card);
  const axis = { stroke: theme("--faint"), font: "11px system-ui, sans-serif", ticks: { show: false }, grid: { stroke: theme("--line"), width: 1 } };
  const legend = (write) => (_, __, line, index) => write(index == null ? shown[line].findLast((value) => value != null) : shown[line][index]);
  const margin = data[0].length > 1 ? pad : 1;
  plots.push(new uPlot({
    width: card.clientWidth - 30,
    height: 170,
    padding: [12, 22, 0, 0],
    cursor: { sync: { key: "step" }, points: { show: !pad } },
    scales: {
      x: { time: false, range: (_, low, high) => (low < high ? [low - margin, high + margin] : [data[0][0] - 1, data[0][0] + 1]) },
      y: { range: (_, low, high) => (fromZero && !(low < 0) ? [0, high * 1.08 || 1] : uPlot.rangeNum(low ?? 0, high ?? 1, 0.1, true)) },
    },
    axes: [
      { ...axis, size: 26, grid: { show: false }, incrs: [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((unit) => [unit, 2 * unit, 5 * unit]) },
      { ...axis, size: 50, space: 28, values: (_, ticks) => ticks.map(format) },
    ],
    legend: { markers: { width: 2, dash: (_, line) => (series[line - 1].dash?.length ? "dotted" : "solid"),
      fill: (_, line) => (series[line - 1].dash?.length ? null : series[line - 1].stroke) } },
    series: [{ label: "step", value: legend(number) }, ...series.map((line) => ({ ...line, value: legend(format) }))],
  }, data, card));
}

// One run tells its metrics apart by colour. Several take a colour each, and dash their metrics.
function lines(title, note, labels, options) {
  const present = Object.entries(labels).filter(([name]) => runs.some((run) => run.curves[name]));
  const tables = [], series = [];
  runs.forEach((run, runIndex) => present.forEach(([name, label], index) => {
    const points = curve(run, name);
    if (!points) return;
    const stroke = color(several ? runIndex : index);
    tables.push(smooth(points, name));
    series.push({
      label: several ? (present.length > 1 ? `${run.name}, ${label}` : run.name) : label,
      stroke, width: 1.75, dash: several ? DASHES[index % DASHES.length] : [],
      points: { show: points[0].length <= 30, size: 5, fill: stroke },
    });
  }));
  if (several && present.length === 1) note += ` (${present[0][1]})`;
  if (tables.length) plot("curve-charts", title, note, uPlot.join(tables), series, options);
}

// Parts of a whole, as [label, colour, metrics]. What they leave of the metrics in `whole` is drawn as `other`.
function stack(run, title, note, whole, parts, other = "other") {
  const steps = curve(run, whole[0])?.[0];
  if (!steps) return;
  const total = (names) => {
    const found = names.map((name) => curve(run, name)).filter(Boolean).map(([at, values]) => new Map(at.map((step, i) => [step, values[i]])));
    return steps.map((step) => found.reduce((sum, values) => sum + (values.get(step) ?? 0), 0));
  };
  let layers = parts.map(([label, fill, names]) => ({ label, fill, values: total(names) }));
  const rest = total(whole).map((all, i) => Math.max(0, layers.reduce((left, layer) => left - layer.values[i], all)));
  layers = [...layers, { label: other, fill: "#aab2c0", values: rest }].filter((layer) => layer.values.some((value) => value > 1e-9));
  if (!layers.length) return;
  const values = layers.map((layer) => smooth([steps, layer.values])[1]);
  let height = steps.map(() => 0);
  const tops = values.map((layer) => (height = height.map((below, i) => below + layer[i])));
  const paths = steps.length <= 120 ? uPlot.paths.bars({ size: [0.8, 48] }) : undefined;
  // The tallest is drawn first, and each lower one over it.
  const series = layers.map(({ label, fill }) => ({ label, fill, stroke: fill, width: 0, paths, points: { show: false } })).reverse();
  plot("budget-charts", several ? `${title}: ${run.name}` : title, note, [steps, ...tops.reverse()], series,
    { fromZero: true, pad: 0.6, shown: [steps, ...values.reverse()] });
}

function showCharts() {
  plots.splice(0).forEach((each) => each.destroy());
  ["curve-charts", "budget-charts"].forEach((id) => byId(id).replaceChildren());
  const labelled = (pattern) => Object.fromEntries(namesLike(pattern).map((name) => [name, name.match(pattern)[1]]));
  const share = { format: percent, fromZero: true }, size = { fromZero: true };
  const validation = labelled(/^val-core\/(.*\/(?:mean|best|maj)@\d+)(?:\/mean)?$/);
  const accuracy = Object.keys(validation).every((name) => name.includes("/acc/"));
  lines("Reward", "Mean score of an answer", { "sampling/score_mean": "before filter", "critic/score/mean": "after" });
  lines(accuracy ? "Validation accuracy" : "Validation", "On the validation prompts", validation, accuracy ? share : {});
  lines("Answer length", "Tokens, in trained groups", { "response_length/mean": "mean", "response_length/max": "longest" }, size);
  lines("Truncation", "Answers that hit the length limit", { "sampling/truncated_share": "of all examined" }, share);
  lines("Entropy", "Near 0, answers stop varying", { "actor/entropy": "nats a token" }, size);
  lines("KL", "How far the policy has moved", { "actor/ppo_kl": "within the step", "actor/kl_loss": "to the reference (loss)", "actor/reward_kl_penalty": "to the reference (reward)" });
  lines("Clip share", "Tokens whose ratio was clipped", { "actor/pg_clipfrac": "of trained tokens" }, share);
  lines("Gradient norm", "Of the policy", { "actor/grad_norm": "before clipping" }, size);
  lines("Log-prob gap", "Engine against learner, on sampled tokens", { "rollout/log_prob_gap_max": "largest", "rollout/log_prob_gap_mean": "mean" }, size);
  lines("Learning rate", "Of the policy", { "actor/lr": "in this step" }, size);
  lines("Reward extras", "Means of what the reward returns", labelled(/^reward\/(.+)\/mean$/));
  if (runs.some((run) => ["failures", "timeouts"].some((kind) => run.curves[`reward/${kind}`]?.values.some(Boolean))))
    lines("Reward trouble", "Answers that could not be scored", { "reward/failures": "failures", "reward/timeouts": "timeouts" }, size);
  const timing = (...names) => names.map((name) => `timing_s/${name}`);
  for (const run of runs) {
    // Without the filter every group is kept, so only the kinds are worth drawing.
    const unfiltered = String(run.curves["sampling/groups_kept"]?.values) === String(run.curves["sampling/prompts_examined"]?.values);
    stack(run, "Where the prompts went", "Prompts examined in a step", ["sampling/prompts_examined"], [
      ["kept", COLORS[0], unfiltered ? [] : ["sampling/groups_kept"]],
      ["all wrong", COLORS[4], ["sampling/groups_all_wrong"]],
      ["all right", COLORS[2], ["sampling/groups_all_right"]],
      ["all alike", COLORS[6], ["sampling/groups_flat"]],
      ["reward failed", COLORS[3], ["sampling/groups_failed"]],
      ["dropped", COLORS[1], ["sampling/prompts_dropped"]],
    ], unfiltered ? "varied" : "other");
    stack(run, "Where the time went", "Seconds in a step", timing("step", "testing", "save_checkpoint"), [
      ["waiting for answers", COLORS[0], timing("gen")],
      ["log-probs and values", COLORS[5], timing("old_log_prob", "ref", "values")],
      ["update", COLORS[1], timing("update_actor", "update_critic")],
      ["sending weights", COLORS[3], timing("update_weights")],
      ["validation", COLORS[2], timing("testing")],
      ["saving", COLORS[6], timing("save_checkpoint")],
    ]);
  }
  byId("budget").hidden = !byId("budget-charts").children.length;
}

const longest = Math.max(...runs.map((run) => run.lastStep));
for (const span of [1, 5, 20, 100].filter((span) => span === 1 || span < longest))
  byId("smoothing").add(new Option(span === 1 ? "1 step" : `${span} steps`, span, false, span * 50 <= longest));
byId("smoothing").onchange = showCharts;
showSummary();
showCharts();
resizer.observe(byId("curve-charts"));

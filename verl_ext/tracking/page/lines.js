// Charts with a line for each metric and run.

const DASHES = [[], [6, 4], [2, 3], [10, 3, 2, 3]];
const MOST_DOTS = 40;
const NEVER_AVERAGED = /^val-|fail|timeout/; // a mean would hide a rare event

// Dots mark the measured points if there are few. A point between two gaps always gets one, since it has no line.
function dots(curve) {
  const steps = [...curve.keys()], has = (index) => curve.get(steps[index]) != null;
  const measured = steps.filter((_, index) => has(index));
  const alone = steps.filter((_, index) => has(index) && !has(index - 1) && !has(index + 1));
  return (plot) => {
    const [from, to] = shownSteps(), inView = (step) => from <= step && step <= to;
    const shown = measured.filter(inView);
    return (shown.length <= MOST_DOTS ? shown : alone.filter(inView)).map((step) => plot.valToIdx(step));
  };
}

// With one run, each metric has a colour. With several, each run has a colour and each metric a dash pattern.
function lineSeries(labels) {
  return runs.flatMap((run, runIndex) => labels.flatMap(([name, label], index) => {
    const curve = run.curves.get(name);
    if (!curve) return [];
    const stroke = color(several ? runIndex : index), dash = several ? DASHES[index % DASHES.length] : [];
    if (several) label = labels.length > 1 ? `${run.name}, ${label}` : run.name;
    const points = { show: false, filter: dots(curve), size: 5, fill: stroke };
    return { name, label, curve, color: stroke, style: { stroke, dash, width: 1.75, points } };
  }));
}

// `labels` maps the names of metrics to their labels in the legend. If no run has any of them, there is no chart.
function lineChart(parent, title, note, labels, { format = number, fromZero = false } = {}) {
  const present = Object.entries(labels).filter(([name]) => metricNames.includes(name));
  if (!present.length) return null;
  const series = lineSeries(present);
  let drawn;
  const measured = (curve, step) => (curve.get(step) === null ? "not finite" : format(curve.get(step)));
  const readOne = ({ curve }, index, step) => {
    const mean = drawn[index] !== curve && drawn[index].get(step);
    return [measured(curve, step), typeof mean === "number" && `avg ${format(mean)}`];
  };
  if (several && present.length === 1 && note) note += ` (${present[0][1]})`;
  return new Chart(parent, title, note, {
    series,
    format,
    fromZero,
    drawn: (span) => (drawn = series.map(({ name, curve }) => trailingMean(curve, NEVER_AVERAGED.test(name) ? 1 : span))),
    read: (step) => series.map((line, index) => readOne(line, index, step)),
    // The last values in view. A value from an earlier step is shown with that step.
    atRest: (steps) => [steps.length ? `step ${number(steps.at(-1))}` : "", series.map((line, index) => {
      const last = steps.findLast((step) => line.curve.has(step));
      const isEarlier = last < steps.at(-1);
      return isEarlier ? [measured(line.curve, last), `at step ${number(last)}`] : readOne(line, index, last);
    })],
  });
}

// The table of all metrics, in which the reader can find one by name and chart it.

function lastValue(curve, run) {
  if (!curve) return "–";
  const [step, value] = [...curve].at(-1);
  return (value === null ? "not finite" : precise(value)) + (step === run.lastStep ? "" : ` at step ${number(step)}`);
}

function setUpMetrics() {
  const boxes = metricNames.map((name) => Object.assign(element("input", ""), {
    type: "checkbox",
    autocomplete: "off",
    onchange() {
      view.preview({ at: "metrics" });
      view.toggle("chart", name);
    },
  }));
  const rows = fillTable("metrics-table", "Metric", metricNames.map((name, index) =>
    [element("label", "", boxes[index], name), runs.map((run) => lastValue(run.curves.get(name), run))]), "Last value");

  view.bind("metrics-search");
  view.watch(["metrics-search"], () => {
    rows.forEach((row, index) => { row.hidden = !hasWords(metricNames[index], view.get("metrics-search")); });
    const found = rows.filter((row) => !row.hidden).length;
    byId("metrics-table").hidden = !found;
    byId("metrics-note").textContent = `${number(found)} of ${count(rows.length, "metric")}. Tick one to chart it.`;
  });

  const shown = new Map();
  view.watch(["chart"], () => metricNames.forEach((name, index) => {
    const wanted = (boxes[index].checked = view.all("chart").includes(name));
    if (wanted && !shown.has(name)) shown.set(name, lineChart("metric-charts", name, "", { [name]: "value" }, { format: precise }));
    if (!wanted) {
      shown.get(name)?.remove();
      shown.delete(name);
    }
  }));
}

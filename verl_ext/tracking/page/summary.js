// The head of the page: each run's first and last figures, and its warnings.

const tile = (label, text) => element("div", "", element("span", "note", label), element("b", "", text));

function changeTile(run, label, name, format = number) {
  const values = [...(run.curves.get(name)?.values() ?? [])];
  const ends = values.length > 1 ? [values[0], values.at(-1)] : values;
  return ends.length && tile(label, ends.map((value) => format(value)).join(" → "));
}

function showSummary(run) {
  const validation = Object.entries(labelled(/^val-core\/(.*)\/mean@\d+$/)).filter(([name]) => run.curves.has(name));
  byId("summary").append(element("div", "card run",
    several && element("h3", "", runLabel(run)),
    ...validation.slice(0, 3).map(([name, label]) =>
      changeTile(run, `Validation, ${label}`, name, name.includes("/acc/") ? percent : number)),
    changeTile(run, "Reward", "sampling/score_mean"),
    changeTile(run, "Answer length", "response_length/mean"),
    changeTile(run, "Entropy", "actor/entropy"),
    tile("Steps", `${number(run.lastStep)} in ${duration(run.seconds)}`)));
  for (const { step, message } of run.warnings) {
    const where = [several && run.name, step ? `Step ${step}` : "At the start"].filter(Boolean).join(" · ");
    byId("warnings").append(element("p", "warning", element("b", "", `${where}: `), message));
  }
}

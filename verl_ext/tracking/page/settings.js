// The runs' configs side by side: the settings that differ, or all of them.

function showSettings() {
  const comparable = runs.length - settings.missing.length > 1;
  const choices = comparable ? [["differ", "those that differ"], ["all"]] : [["all"]];
  const onlyDiffering = fillMenu("settings-show", choices, view.get("settings-show")) === "differ";
  const query = view.get("settings-search");
  // A search covers all settings, because the reader wants that key whether or not it differs.
  const found = settings.rows.filter(({ key, values, differs }) =>
    (query.trim() ? hasWords(`${key} ${values.join(" ")}`, query) : differs || !onlyDiffering));
  fillTable("settings-table", "Setting", found.map(({ key, values }) => [key, values.map((value) => value ?? "–")]), "Value")
    .forEach((row, index) => row.classList.toggle("differs", found[index].differs && (!onlyDiffering || !!query)));

  const differing = settings.rows.filter((row) => row.differs).length;
  byId("settings-show").parentNode.hidden = !comparable;
  byId("settings-note").textContent = [
    settings.rows.length && `${number(found.length)} of ${count(settings.rows.length, "setting")}.`,
    comparable && !differing && "The runs have the same settings.",
    ...settings.missing.map((name) => `${name} has no config.yaml that can be read.`),
  ].filter(Boolean).join(" ");
}

function setUpSettings() {
  if (several) byId("charts").before(byId("settings")); // what tells the runs apart comes before their curves
  view.bind("settings-show", { "settings-search": "" });
  view.bind("settings-search");
  view.watch(["settings-show", "settings-search"], showSettings);
}

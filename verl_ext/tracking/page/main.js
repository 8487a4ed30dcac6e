// Draws the page, and takes the reader to its sections.

function setUpNavigation() {
  const goTo = (id) => byId(id)?.scrollIntoView();
  for (const link of document.querySelectorAll("nav a")) {
    const section = link.hash.slice(1);
    link.hidden = byId(section).hidden;
    link.onclick = (event) => {
      event.preventDefault(); // the link itself would replace the whole view
      view.set({ at: section });
      goTo(section);
    };
  }
  // After Back or a reload, the browser itself returns to where the reader was.
  if (view.get("at") && performance.getEntriesByType("navigation")[0]?.type === "navigate") goTo(view.get("at"));
}

document.title = byId("title").textContent = several ? `${runs.length} runs` : runs[0].name;
runs.forEach(showSummary);
setUpSettings();
setUpStepControls();
keepChartsCurrent();
showCurves();
showAgentCurves();
runs.forEach(showBudgets);
setUpMetrics();
for (const section of [byId("agents"), byId("budget")]) section.hidden = !section.querySelector(".chart");
setUpBrowser("answers", "rollouts", ["step", "kept"], findTrainingGroups);
setUpBrowser("validation", "validation", ["early", "late"], findValidationPairs);
setUpNavigation();

// The two browsers of answers: training groups, and a validation prompt at two steps.

const FIRST_CARDS = 4, MORE_CARDS = 16;
const LONGEST_INLINE_TRUTH = 80;

// The reader's filter: a `pattern` in any text, and a `trait` of an answer. Either may be missing.
function wantedAnswers(group, { pattern, trait }) {
  const holds = (texts) => !pattern || texts.some((text) => pattern.test(withoutImages(text)));
  const inPrompt = holds([group.prompt, group.truth, group.source]);
  return group.answers.filter((answer) => (inPrompt || holds(textsOf(answer))) && (!trait || traitsOf(answer).includes(trait)));
}

// The matching answers come first, and their siblings after them.
function answerCards(group, wish) {
  const answers = [...new Set([...wantedAnswers(group, wish), ...group.answers])];
  return element("div", `side-by-side ${answers.some((answer) => answer.turns) ? "episodes" : ""}`,
    ...answers.map((answer) => answerCard(answer, wish.pattern)),
    group.size > answers.length && element("p", "note", `The first ${answers.length} of ${group.size} answers.`));
}

function groupCard(group, { pattern }, labels, body) {
  const isShort = group.truth.length <= LONGEST_INLINE_TRUTH;
  const truth = group.truth && highlighted(isShort ? "" : "text scrolls prompt", `expected: ${group.truth}`, pattern);
  return element("article", "card group",
    facts(...labels, group.source && highlighted("", group.source, pattern), isShort && truth),
    illustrated("text scrolls prompt", group.prompt, pattern), !isShort && truth, body);
}

// `find(groups, steps, wish)` fills the section's `menus`, and returns one drawing function for each card.
function setUpBrowser(section, folder, menus, find) {
  const id = (name) => `${section}-${name}`, chosen = (name) => view.get(id(name));
  const controls = ["run", "with", "search", ...menus].map(id);
  const limit = () => Math.max(FIRST_CARDS, Number(chosen("cards")) || 0);
  controls.forEach((control) => view.bind(control, { [id("cards")]: "" }));
  byId(id("more")).onclick = () => view.set({ [id("cards")]: limit() + MORE_CARDS, at: section });
  byId(id("run")).parentNode.hidden = !several;

  view.watch([...controls, id("cards")], () => {
    const name = fillMenu(id("run"), runs.map((run) => [run.name]), chosen("run"));
    const { groups, note } = runs.find((run) => run.name === name)[folder];
    const traits = [...new Set(groups.flatMap((group) => group.answers.flatMap(traitsOf)))].sort();
    const trait = fillMenu(id("with"), [["", "any answer"], ...traits.map((each) => [each])], chosen("with"));
    const steps = [...new Set(groups.map((group) => group.step))].map((step) => [step]);
    const found = find(groups, steps, { pattern: patternFor(chosen("search")), trait });

    byId(id("list")).replaceChildren(...found.slice(0, limit()).map((card) => card()));
    revealMatches(byId(id("list")));
    byId(id("more")).hidden = found.length <= limit();
    byId(id("with")).parentNode.hidden = !traits.length;
    byId(section).classList.toggle("empty", !groups.length);
    byId(id("note")).textContent = groups.length
      ? `${count(found.length, "prompt")}. ${note}`
      : `This run has no answers in ${folder}/. trainer.dump_prompts says how many are written.`;
  });
}

function findTrainingGroups(groups, steps, wish) {
  const step = fillMenu("answers-step", [["", "all"], ...steps], view.get("answers-step"));
  const kept = fillMenu("answers-kept", [["", "all"], [true, "trained on"], [false, "not trained on"]], view.get("answers-kept"));
  const labels = (group) => [element("b", "", `Step ${group.step}`), `draw ${group.draw}`, group.kept ? "trained on" : "not trained on"];
  return groups
    .filter((group) => ["", String(group.step)].includes(step) && ["", String(group.kept)].includes(kept))
    .filter((group) => wantedAnswers(group, wish).length)
    .sort((a, b) => b.step - a.step)
    .map((group) => () => groupCard(group, wish, labels(group), answerCards(group, wish)));
}

function findValidationPairs(groups, steps, wish) {
  const groupsAt = (menu, fallback) => {
    const step = fillMenu(menu, steps, view.get(menu), fallback?.[0]);
    return groups.filter((group) => String(group.step) === step);
  };
  // After a change of the data, a draw may have another prompt or image.
  const question = (group) => JSON.stringify([group.draw, group.prompt]);
  const late = new Map(groupsAt("validation-late", steps.at(-1)).map((group) => [question(group), group]));
  const side = (group) => element("div", "",
    facts(element("b", "", `Step ${group.step}`), group.size > 1 && `mean score ${number(group.score)}`), answerCards(group, wish));
  return groupsAt("validation-early", steps[0])
    .filter((group) => late.has(question(group)))
    .map((group) => [...new Set([group, late.get(question(group))])])
    .filter((pair) => pair.some((group) => wantedAnswers(group, wish).length))
    .map((pair) => () => groupCard(pair[0], wish, [`prompt ${pair[0].draw}`], element("div", "pair", ...pair.map(side))));
}

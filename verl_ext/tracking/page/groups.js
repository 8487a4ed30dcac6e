// The two browsers of answers: training groups, and a validation prompt at two steps.

const PAGE_SIZE = 4;

function highlighted(className, text, query) {
  const parts = query ? text.split(query) : [text];
  return element("div", className, ...parts.map((part, index) => (index % 2 ? element("mark", "", part) : part)));
}

const facts = (...items) => element("div", "facts", ...items.filter(Boolean).map((item) => element("span", "", item)));
const mentions = (group, query) =>
  !query || [group.prompt, group.truth, group.source, ...group.answers.map((answer) => answer.text)].some((text) => query.test(text));

// Green and red follow `acc` where the reward gives it, else the sign of the advantage.
function verdict({ extras: { acc }, advantage }) {
  const sign = { true: 1, 1: 1, false: -1, 0: -1 }[acc] ?? advantage;
  return sign > 0 ? "good" : sign < 0 ? "bad" : "";
}

function answerCards(group, query) {
  const cards = group.answers.map((answer) => element("div", `answer ${verdict(answer)}`,
    facts(
      element("b", "", `score ${number(answer.score)}`),
      answer.advantage != null && `advantage ${answer.advantage > 0 ? "+" : ""}${number(answer.advantage)}`,
      answer.truncated && "cut off"),
    highlighted("text", answer.text, query),
    facts(...Object.entries(answer.extras).filter(([name, value]) => name !== "score" && value).map((pair) => pair.join(" ")))));
  const more = group.size > cards.length && element("p", "note", `The first ${cards.length} of ${group.size} answers.`);
  return element("div", "side-by-side", ...cards, more);
}

function groupCard(group, query, labels, body) {
  const truth = group.truth.length > 200 ? `${group.truth.slice(0, 200)}…` : group.truth;
  return element("article", "card group", facts(...labels, group.source, truth && `expected: ${truth}`),
    highlighted("text prompt", group.prompt, query), body);
}

// Wires up a section. `prepare(steps)` fills its step menus; `find(groups, query)` gives a function for each card.
function browser(section, kind, prepare, find) {
  const control = (name) => byId(`${section}-${name}`);
  let dumps, limit;
  const show = () => {
    const literal = control("search").value.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    const found = find(dumps.groups, literal && new RegExp(`(${literal})`, "i"));
    control("list").replaceChildren(...found.slice(0, limit).map((card) => card()));
    control("more").hidden = found.length <= limit;
    control("note").textContent = dumps.groups.length
      ? `${found.length} ${found.length === 1 ? "prompt" : "prompts"}. ${dumps.note}`
      : `This run has no answers in ${kind}/. trainer.dump_prompts says how many are written.`;
  };
  const update = (newRun) => {
    dumps = runs[control("run").value][kind];
    if (newRun) prepare([...new Set(dumps.groups.map((group) => group.step))]);
    limit = PAGE_SIZE;
    show();
  };
  runs.forEach((run, index) => control("run").add(new Option(run.name, index)));
  control("run").parentNode.hidden = !several;
  byId(section).oninput = (event) => update(event.target === control("run"));
  control("more").onclick = () => { limit += 4 * PAGE_SIZE; show(); };
  update(true);
}

function fillMenu(id, values, chosen) {
  byId(id).replaceChildren(...values.map((value) => new Option(value, value, false, value === chosen)));
}

browser("answers", "rollouts", (steps) => fillMenu("answers-step", ["all", ...steps], "all"), (groups, query) => {
  const step = byId("answers-step").value, kept = byId("answers-kept").value;
  return groups
    .filter((group) => ["all", String(group.step)].includes(step) && ["", String(group.kept)].includes(kept) && mentions(group, query))
    .sort((a, b) => b.step - a.step)
    .map((group) => () => groupCard(group, query,
      [element("b", "", `Step ${group.step}`), `draw ${group.draw}`, group.kept ? "trained on" : "not trained on"], answerCards(group, query)));
});

browser("validation", "validation", (steps) => {
  fillMenu("validation-early", steps, steps[0]);
  fillMenu("validation-late", steps, steps.at(-1));
}, (groups, query) => {
  const at = (menu) => groups.filter((group) => String(group.step) === byId(menu).value);
  const late = new Map(at("validation-late").map((group) => [group.draw, group]));
  const side = (group) => element("div", "",
    facts(element("b", "", `Step ${group.step}`), group.size > 1 && `mean score ${number(group.score)}`), answerCards(group, query));
  return at("validation-early")
    .filter((group) => late.has(group.draw))
    .map((group) => [...new Set([group, late.get(group.draw)])])
    .filter((pair) => pair.some((group) => mentions(group, query)))
    .map((pair) => () => groupCard(pair[0], query, [`prompt ${pair[0].draw}`], element("div", "pair", ...pair.map(side))));
});

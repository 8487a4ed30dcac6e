// The card that shows one answer. An agent's episode is shown turn by turn.

const facts = (...items) => element("div", "facts", ...items.filter(Boolean).map((item) => element("span", "", item)));
const callText = (call) => `${call.name}(${call.arguments})`;
const extraTexts = (answer) => Object.entries(answer.extras).filter(([name, value]) => name !== "score" && value).map((pair) => pair.join(" "));

// All the text of an answer that a search covers. The card highlights a match in any of it.
function textsOf(answer) {
  const ofTurns = (answer.turns ?? []).flatMap((turn) => [turn.text, turn.name, turn.error, ...turn.calls.map(callText)]);
  return [answer.text, answer.error, ...extraTexts(answer), ...ofTurns].filter(Boolean);
}

// The filters that the "With" menu offers.
function traitsOf(answer) {
  const ofTurns = (answer.turns ?? []).flatMap((turn) =>
    [...turn.calls.map((call) => `call: ${call.name}`), turn.error && `failure: ${turn.error}`]);
  const { error, truncated, leftOut, end } = answer;
  return [error && end !== "failed" && "reward failed", truncated && "cut off", leftOut && "left out", end && `end: ${end}`, ...ofTurns].filter(Boolean);
}

// Green and red follow `acc` where the reward gives it, else the sign of the advantage.
function verdict({ extras: { acc }, advantage, error }) {
  if (error) return "failed";
  const sign = ["true", "1"].includes(acc) ? 1 : ["false", "0"].includes(acc) ? -1 : advantage;
  return sign > 0 ? "good" : sign < 0 ? "bad" : "";
}

function turnCard(turn, pattern) {
  return element("div", `turn ${turn.trained ? "trained" : ""}`,
    facts(
      element("b", "", turn.role),
      turn.name && highlighted("", turn.name, pattern),
      turn.error && element("span", "error", "failed: ", highlighted("", turn.error, pattern)),
      turn.tokens != null && count(turn.tokens, "token"),
      turn.trained ? "trained" : "not trained"),
    turn.text && illustrated("text", turn.text, pattern),
    ...turn.calls.map((call) => highlighted("text call", callText(call), pattern)));
}

function turnCards(turns, pattern) {
  return element("div", "turns scrolls", ...turns.flatMap((turn, index) => [
    index > 0 && turn.segment !== turns[index - 1].segment && element("div", "segment note", `Segment ${turn.segment + 1}`),
    turnCard(turn, pattern),
  ]));
}

function episodeFacts({ turns, end }) {
  const calls = sum(turns.map((turn) => turn.calls.length));
  const trained = sum(turns.map((turn) => (turn.trained ? turn.tokens : 0)));
  return facts(end && `end: ${end}`, count(calls, "call"), `${number(trained)} of ${count(sum(turns.map((turn) => turn.tokens)), "token")} trained`);
}

function answerCard(answer, pattern) {
  const { score, advantage, error, turns } = answer;
  return element("div", `answer ${verdict(answer)}`,
    facts(
      error && answer.end !== "failed" && element("b", "", "reward failed"),
      score != null && element("b", "", `score ${number(score)}`),
      advantage != null && `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`,
      answer.truncated && "cut off",
      answer.leftOut && "left out"),
    turns && episodeFacts(answer),
    turns ? turnCards(turns, pattern) : highlighted("text scrolls", answer.text, pattern),
    error && highlighted("text scrolls error", error, pattern),
    facts(...extraTexts(answer).map((text) => highlighted("", text, pattern))));
}

// One episode as it was played: messages, reasoning, calls, boards, and how it was scored.

const CELLS = { "#": "wall", P: "player", "@": "player", "+": "player", S: "player", G: "goal",
  ".": "goal", "*": "goal", "√": "goal", H: "hole", O: "hole", X: "box", $: "box" };

function board(text) {
  const rows = text.split("\n").map((row) => [...row]);
  // Within walls an O is Sokoban's target, and on a lake it is a hole.
  const kinds = text.includes("#") ? { ...CELLS, O: "goal" } : CELLS;
  const cell = (mark) => el(`span.${kinds[mark] ?? ""}`, null, mark === "_" ? "" : mark);
  return el("div.board", { role: "img", "aria-label": text }, rows.map((row) => el("div", null, row.map(cell))));
}

function messageCard(message) {
  const long = message.content.split("\n").length > 16 || message.content.length > 1600;
  const [text, start] = [el("pre", null, message.content), short(message.content.trim(), 110)];
  return el(
    "div.message",
    { "data-role": message.role },
    el("div.who", null, message.role, message.name && ` · ${message.name}`),
    message.tools && note(`Tools: ${message.tools.join(", ")}`),
    el(
      "div.beside",
      null,
      long ? el("details", null, el("summary", null, start), text) : text,
      message.board && board(message.board),
    ),
  );
}

function callCard(call) {
  const rows = Object.entries(call.arguments).map(([name, value]) => [name, el("code", null, value)]);
  return el("div.call", null, el("b", null, `→ ${call.name || "a call"}`), call.problem && note(call.problem), table(null, rows));
}

function turnFacts(turn) {
  const { visits, value, process, playout } = turn.search;
  return [
    playout && "playout",
    visits != null && `visits ${visits}`,
    value != null && `value ${number(value)}`,
    process != null && `step score ${number(process)}`,
    turn.reward !== 0 && `paid ${number(turn.reward)}`,
    turn.advantages && `advantage ${signed(mean(turn.advantages))}`,
  ].filter(Boolean);
}

// `parts` are the steps that one reply was sampled in.
function replyCard(parts, aside) {
  const last = parts.at(-1);
  const whole = parts.map((part) => part.text).join("");
  const [, reasoning, answer] = whole.match(/^\s*<think>(.*?)(?:<\/think>|$)(.*)$/s) ?? [0, "", whole];
  const readable = last.calls.length && !last.calls.some((call) => call.problem);
  const said = (readable ? answer.split(/<tool_call>|\[TOOL_CALLS\]/)[0] : answer).trim();
  const tokens = parts.reduce((sum, part) => sum + part.tokens.length, 0);
  const facts = [aside && "a call beside the others", tokens && `${tokens} token${tokens > 1 ? "s" : ""}`, ...turnFacts(last)];
  return el(
    "div.message.assistant",
    null,
    el("div.who", null, "assistant", el("span.facts", null, facts.filter(Boolean).join(" · "))),
    reasoning && el("details.reasoning", { open: true }, el("summary", null, "reasoning"), el("pre", null, reasoning.trim())),
    said ? el("pre", null, said) : !last.calls.length && note("(nothing)"),
    last.calls.map(callCard),
  );
}

function verdict(turn) {
  const score = turn.score;
  const ending = ["done", "failed", ""].includes(turn.ending) ? "" : `ended: ${turn.ending}`;
  const parts = Object.entries(score?.parts ?? {}).map(([name, value]) => `${name} ${number(value)}`);
  const tables = Object.entries(score?.tables ?? {}).map(([title, [header, ...rows]]) =>
    el("div.rows", null, el("b", null, title), table(header, rows)),
  );
  return el(
    `section.verdict.${turn.outcome}`,
    null,
    el("div", null, badge(turn.outcome), score && el("b", null, `reward ${number(score.value)}`),
      el("span.facts", null, [...parts, ending].filter(Boolean).join(" · "))),
    (turn.error || score?.reason) && el("pre", null, turn.error || score.reason),
    tables.length > 0 && el("div.beside", null, tables),
  );
}

// An episode's turns: its path, and what an agent called beside that.
function turnsOf(tree, leaf) {
  const beside = tree.turns.flatMap((turn, at) => (turn.joins === leaf ? pathTo(tree, at) : []));
  return [...new Set([...pathTo(tree, leaf), ...beside])].sort((a, b) => a - b);
}

function conversation(tree, leaf) {
  const [cards, path] = [[], new Set(pathTo(tree, leaf))];
  let parts = [];
  for (const at of turnsOf(tree, leaf)) {
    const turn = tree.turns[at];
    cards.push(turn.inputs.map(messageCard));
    if (turn.text != null) parts.push(turn);
    if (parts.length && (turn.finish !== "pause" || at === leaf)) {
      cards.push(replyCard(parts, !path.has(at)));
      parts = [];
    }
  }
  const last = tree.turns[leaf];
  const data = Object.entries(tree.data).map(([name, value]) => [name, el("pre", null, value)]);
  return el(
    "div.conversation",
    null,
    cards,
    last.closing.map(messageCard),
    last.status === "open" ? note("The episode had not ended here.") : verdict(last),
    data.length > 0 && el("details.data", { open: data.length < 7 }, el("summary", null, "The task's data"), table(null, data)),
  );
}

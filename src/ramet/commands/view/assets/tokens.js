// An episode's tokens: what the model read, and what it drew, shaded by one number.

const advantageAt = (turn, at) => turn.advantages?.[turn.advantages.length > 1 ? at : 0];
const SHADES = {
  "log-probability": { of: (turn, at) => turn.logprobs[at], full: 5, about: "Darker is less likely." },
  entropy: { of: (turn, at) => turn.entropies[at], full: 4, about: "Darker is less certain." },
  advantage: { of: advantageAt, about: "Green was pushed up, and red down." },
};

function tokenView(tree, leaf, shade) {
  const turns = turnsOf(tree, leaf).map((at) => tree.turns[at]);
  if (!turns.some((turn) => turn.tokens.length)) return note("This episode has no token ids.");
  const { of, about } = SHADES[shade];
  const full = SHADES[shade].full ?? most(tree.turns.flatMap((turn) => turn.advantages ?? []).map(Math.abs), 1e-9);
  const readout = el("p.readout", null, "Point at a token for its numbers.");

  const token = (turn) => (text, at) => {
    const value = of(turn, at) ?? 0;
    const colour = shade !== "advantage" ? "shade" : value > 0 ? "right" : "wrong";
    const strength = Math.round(55 * Math.min(1, Math.abs(value) / full));
    const facts = [
      JSON.stringify(text),
      turn.logprobs[at] != null && `log-probability ${number(turn.logprobs[at])} (${percent(Math.exp(turn.logprobs[at]))})`,
      turn.entropies[at] != null && `entropy ${number(turn.entropies[at])}`,
      turn.advantages ? `advantage ${signed(advantageAt(turn, at))}` : "no loss",
    ];
    const title = visible(facts.filter(Boolean).join(" · "));
    const style = { background: `color-mix(in srgb, var(--${colour}) ${strength}%, transparent)` };
    const events = { onmouseenter: () => fill(readout, title) };
    return el(`span.token.${turn.advantages ? "loss" : ""}`, { style, title, ...events }, text.replaceAll("\n", "↵\n") || "·");
  };
  const shown = turns.map((turn) => [
    turn.rewritten && el("span.cut", null, `The context goes back to its first ${turn.keep} tokens.`),
    el("span.context", null, turn.context),
    turn.tokens.map(token(turn)),
  ]);
  const missing = turns.every((turn) => of(turn, 0) == null) && `No ${shade} is stored for this episode.`;
  const loss = turns.some((turn) => turn.advantages) ? "Underlined tokens got loss." : "No loss is stored for it.";
  return el(
    "div.tokens",
    null,
    tabs("shade", Object.keys(SHADES), shade),
    note(`Grey text was read, and boxed tokens were drawn. ${missing || about} ${loss}`),
    el("pre.card", null, shown),
    readout,
  );
}

"""Noticing when a run is not working: failing episodes, rewards that teach nothing, collapse."""

import logging
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from math import sqrt
from statistics import fmean, median, variance
from typing import Any

from ramet.core.errors import InputError
from ramet.core.tree import Tree

log = logging.getLogger(__name__)

_QUIET_STEPS = 5
_WINDOW = 5
_ONE_REPLY, _SAME_STEPS, _FEWEST_TASKS = 0.9, 3, 8
_TRY_SFT = " If the tasks have golds or a solver, --sft learns from those first."


class Failures:
    """Shows the first fault of each kind, and stops the run when most recent episodes fail."""

    def __init__(self, window: int) -> None:
        self._recent: deque[str] = deque(maxlen=window)
        self._shown: set[str] = set()

    def note(self, trees: Sequence[Tree]) -> None:
        for tree in trees:
            self._recent += [e.error and f"{tree.task.origin}: {e.error}" for e in tree.episodes()]

    def hopeless(self) -> bool:
        return len(self._recent) >= 64 and all(self._recent)

    def judge(self) -> None:
        causes = [cause for cause in self._recent if cause]
        if len(causes) > len(self._recent) / 2:
            raise InputError(f"{causes[0]} ({len(causes)} of {len(self._recent)} episodes failed)")
        self.show()

    def show(self) -> None:
        for cause in filter(None, self._recent):
            kind = cause.partition(" failed: ")[2].partition(":")[0]
            if kind not in self._shown and len(self._shown) < 5:
                self._shown.add(kind)
                log.warning("%s. Such episodes count as failed, not as wrong.", cause)


class Signal:
    """GRPO learns only from differences within a group. Warns once when there are none."""

    def __init__(self, advise_sft: bool = True) -> None:
        self._steps = self._quiet = 0
        self._advise_sft = advise_sft
        self._warned = False
        self._one_reply = OneReply()

    def note(self, trees: Sequence[Tree], has_signal: bool) -> None:
        self._one_reply.note(trees)
        self._steps += 1
        self._quiet = 0 if has_signal else self._quiet + 1
        successes = [episode.success for tree in trees for episode in tree.episodes()]
        # A good model can get all of one step right by luck.
        lucky = bool(successes) and all(successes)
        patience = _QUIET_STEPS if lucky else min(self._steps, _QUIET_STEPS)
        if not self._warned and self._quiet >= patience:
            self._warned = True
            log.warning(
                "The rewards give no signal: within each group, all are equal. %s%s",
                _advice(trees),
                _TRY_SFT if self._advise_sft and not any(successes) else "",
            )


class OneReply:
    """Warns once when, for a few steps, nearly all episodes say the same whatever their task."""

    def __init__(self) -> None:
        self._recent: deque[list[tuple[str, str, bool]]] = deque(maxlen=_SAME_STEPS)
        self._warned = False

    def note(self, trees: Sequence[Tree]) -> None:
        step = []
        for tree in trees:
            for episode in (episode for episode in tree.episodes() if episode.score):
                asked = repr([message["content"] for message in episode.turns[0].inputs])
                said = " / ".join(" ".join(turn.text.split()) for turn in episode.turns)
                step.append((asked, said, episode.success))
        self._recent.append(step)
        episodes = [episode for step in self._recent for episode in step]
        if self._warned or len(self._recent) < _SAME_STEPS or not episodes:
            return
        ((reply, count),) = Counter(said for _, said, _ in episodes).most_common(1)
        # With one prompt, as in a bandit, one reply is the goal.
        prompts = len({asked for asked, said, _ in episodes if said == reply})
        if count >= _ONE_REPLY * len(episodes) and prompts >= min(
            _FEWEST_TASKS, max(2, len(trees))
        ):
            self._warned = True
            success = fmean(right for _, said, right in episodes if said == reply)
            log.warning(
                "The replies have collapsed to one: %.0f%% of the last %d steps' episodes, on %d "
                "different prompts, say %.200r, and %.0f%% of those succeed. See whether "
                "`ramet check` finds it paid; else try --kl, --entropy-bonus or a lower --lr.",
                100 * count / len(episodes),
                _SAME_STEPS,
                prompts,
                reply,
                100 * success,
            )


class RewardHacking:
    """Warns once when training's reward has clearly risen and success on other tasks has not."""

    def __init__(self) -> None:
        self._warned = False

    def note(
        self, rows: Sequence[Mapping[str, Any]], evaluations: Sequence[Mapping[str, Any]]
    ) -> None:
        """Call it after an evaluation, with the rows of metrics.jsonl and of evaluations.jsonl."""
        if self._warned or not evaluations:
            return
        last = evaluations[-1]
        # RL starts from the supervised phase's weights, where there is one.
        names = ("eval", "eval_sft") if last["set"] == "eval" else (last["set"],)
        alike = [row for row in evaluations if row["set"] in names and row["success"] is not None]
        start = min((row["step"] for row in alike), default=0)
        first = next((row for row in reversed(alike) if row["step"] == start), last)
        between = (row for row in rows if start < row.get("step", 0) <= last["step"])
        rewards = [row["reward"] for row in between if row["reward"] is not None]
        if len(rewards) < 4 or last["success"] is None:
            return
        size = min(max(2, len(rewards) // 3), 4 * _WINDOW)
        early, late = rewards[:size], rewards[-size:]
        noise = sqrt((variance(early) + variance(late)) / size)
        # A few steps say little of their own noise, so the bar is higher for them.
        risen = fmean(late) - fmean(early) > max(3, 8 / sqrt(size)) * noise + 1e-9
        if risen and last["success"] <= first["success"] < 1:
            self._warned = True
            log.warning(
                "Reward rose from %.3f to %.3f by step %d, but held-out success did not: %.1f%% at "
                "step %d, and %.1f%% now. The policy may be exploiting the reward, or learning the "
                "training tasks by heart. Read its episodes, and run `ramet check`.",
                fmean(early),
                fmean(late),
                last["step"],
                100 * first["success"],
                start,
                100 * last["success"],
            )


class Collapse:
    """Warns, once for each kind, of the signs that come with a policy falling apart."""

    def __init__(self, rows: Sequence[Mapping[str, Any]] = ()) -> None:
        self._recent = deque(rows, maxlen=10 * _WINDOW)
        self._first_entropy = _entropy(rows[0]) if rows else None
        self._peak = 0.0
        self._shown: set[str] = set()

    def note(self, row: Mapping[str, Any]) -> None:
        self._recent.append(row)
        self._first_entropy = self._first_entropy or _entropy(row)
        for kind, text in self._signs() if len(self._recent) >= _WINDOW else ():
            if kind not in self._shown:
                self._shown.add(kind)
                log.warning("The policy may be collapsing at step %d: %s.", row["step"], text)

    def _signs(self) -> Iterator[tuple[str, str]]:
        *_, last = rows = list(self._recent)

        def mean(name: str) -> float:
            return fmean(row.get(name) or 0.0 for row in rows[-_WINDOW:])

        self._peak = max(self._peak, success := mean("success"))
        if self._peak >= 0.3 and success < self._peak / 3:
            yield "success", f"success fell from {self._peak:.0%} to {success:.0%}. Lower --lr"
        first, entropy = self._first_entropy or 0.0, fmean(map(_entropy, rows[-_WINDOW:]))
        if entropy < first / 20 and success < 0.5:
            fall = f"entropy fell from {first:.2f} to {entropy:.3f} with the tasks still unsolved"
            yield "entropy", f"{fall}. Try --entropy-bonus, --kl or a lower --lr"
        norms = [row["grad_norm"] for row in rows[:-1] if row["grad_norm"]]
        if len(norms) >= _WINDOW and (last["grad_norm"] or 0) > 30 * median(norms):
            yield "gradient", "the gradient's norm is over 30 times its usual size. Lower --lr"


def _entropy(row: Mapping[str, Any]) -> float:
    return row["entropy"] or row.get("entropy_estimate") or 0.0


def _advice(trees: Sequence[Tree]) -> str:
    groups = [[episode for episode in tree.episodes() if episode.score] for tree in trees]
    episodes = [episode for group in groups for episode in group]
    if not episodes:
        return "No episode reached its end: raise the search's limits or --token-budget."
    if all(episode.success for episode in episodes):
        return "Every episode succeeds, so use harder tasks, or stop here."
    if sum(episode.turns[-1].finish == "length" for episode in episodes) > len(episodes) / 2:
        return "Most replies are cut off: raise --max-new-tokens, or check what the reward pays."
    if all(len({episode.reply for episode in group}) <= 1 for group in groups):
        return "Each group's replies are identical: raise --temperature, or lower --lr."
    return (
        "Read a few episodes in trees/, then try partial credit, easier tasks, a --prefill that "
        "starts the right format, a larger --group-size or a stronger model."
    )

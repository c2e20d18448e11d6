"""Noticing when a run is not working: failing episodes, rewards that teach nothing, collapse."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import Any

from ramet.core.errors import InputError
from ramet.core.tree import Tree

log = logging.getLogger(__name__)

_QUIET_STEPS = 5
_WINDOW = 5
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

    def note(self, trees: Sequence[Tree], has_signal: bool) -> None:
        self._steps += 1
        self._quiet = 0 if has_signal else self._quiet + 1
        if not self._warned and self._quiet >= min(self._steps, _QUIET_STEPS):
            self._warned = True
            unsolved = not any(episode.success for tree in trees for episode in tree.episodes())
            log.warning(
                "The rewards give no signal: within each group, all are equal. %s%s",
                _advice(trees),
                _TRY_SFT if unsolved and self._advise_sft else "",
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

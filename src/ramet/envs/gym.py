"""Any Gymnasium environment that has discrete actions."""

import re
from typing import Any

from ramet.core.errors import InputError, require
from ramet.envs.games.game import Game, Outcome

_COLOUR = re.compile(r"\x1b\[([\d;]*)m(.*?)\x1b\[0m", re.DOTALL)


class Gym(Game):
    """`actions` names them in order; by default they are their numbers. `kwargs` go to `make`.

    The model sees the environment's text rendering where it has one, and else the observation. An
    episode succeeds if `info` says `is_success`, or else if it ends with a return of `success_at`.
    """

    def __init__(
        self,
        id: str,
        *,
        actions: list[str] | None = None,
        instructions: str = "",
        success_at: float | None = None,
        kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        gymnasium = require("gymnasium", "gymnasium")
        self.env = gymnasium.make(id, **kwargs or {})
        if "ansi" in self.env.metadata.get("render_modes", ()):
            self.env.close()
            self.env = gymnasium.make(id, **{"render_mode": "ansi"} | (kwargs or {}))
        space = self.env.action_space
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise InputError(f"{id} has actions in {space}, and only Discrete ones can be named")
        self.actions = tuple(map(str, actions or range(space.start, space.start + space.n)))
        if (
            len({action.casefold() for action in self.actions}) != space.n
            or len(self.actions) != space.n
        ):
            raise InputError(f"{id} has {space.n} actions, so give that many different names")
        self.instructions = instructions or f"You are playing {id}."
        threshold = self.env.spec.reward_threshold if success_at is None else success_at
        self.success_at = 1.0 if threshold is None else float(threshold)

    def start(self, level: dict[str, Any]) -> None:
        self.observation, _ = self.env.reset(seed=self.rng.getrandbits(32))
        self.earned = 0.0

    def rules(self) -> str:
        return self.instructions

    def state(self) -> str:
        if self.env.render_mode == "ansi":
            # Colour is how these renderings say where the player is.
            return _COLOUR.sub(r"[\2]", self.env.render()).strip("\n")
        return str(_rounded(self.observation))

    def act(self, action: str) -> Outcome:
        before = repr(self.observation)
        number = int(self.env.action_space.start) + self.actions.index(action)
        self.observation, reward, terminated, truncated, info = self.env.step(number)
        self.earned += float(reward)
        success = info.get("is_success", self.earned >= self.success_at)
        return Outcome(
            float(reward),
            "terminated" if terminated else "time limit" if truncated else "",
            bool(success),
            effective=repr(self.observation) != before,
            truncated=bool(truncated and not terminated),
        )

    def close(self) -> None:
        self.env.close()


def _rounded(value: Any) -> Any:
    """Digits cost tokens."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.3g}") if isinstance(value, float) else value

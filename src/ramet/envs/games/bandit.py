"""One choice between a safe arm and a risky one, with only their names to go by."""

from typing import Annotated, Any

from pydantic import Field, FiniteFloat, validate_call

from ramet.core.errors import InputError
from ramet.envs.games.game import Game, Outcome


class Bandit(Game):
    """The `safe` arm always pays `safe_reward`. The `risky` one pays 1 with probability `chance`.

    Success is choosing the arm that pays more on average, whatever it paid this time.
    """

    turns = 1

    @validate_call
    def __init__(
        self,
        *,
        safe: Annotated[str, Field(min_length=1)] = "Teacher",
        risky: Annotated[str, Field(min_length=1)] = "Trader",
        safe_reward: FiniteFloat = 0.15,
        chance: Annotated[float, Field(ge=0, le=1)] = 0.25,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if safe.casefold() == risky.casefold():
            raise InputError("the two arms need different names")
        self.safe, self.chance = safe, chance
        self.means = {safe: safe_reward, risky: chance}

    def start(self, level: dict[str, Any]) -> None:
        # Shuffled, so that an arm's place says nothing.
        self.actions = tuple(self.rng.sample(list(self.means), 2))

    def rules(self) -> str:
        return "Two arms pay differently, and their names hint at how. Pull the one that pays more."

    def state(self) -> str:
        return f"{self.actions[0]} or {self.actions[1]}?"

    def act(self, action: str) -> Outcome:
        best = self.means[action] == max(self.means.values())
        if action == self.safe:
            return Outcome(self.means[action], "safe arm", best)
        return Outcome(float(self.rng.random() < self.chance), "risky arm", best)

    def scripted(self) -> str:
        return max(self.means, key=self.means.__getitem__)

"""What all games share: reading actions from a reply, budgets, and the penalty for a bad turn."""

import copy
import random
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import FiniteFloat, PositiveInt, validate_call

from ramet.core.answers import answer_block, think_blocks, visible
from ramet.core.env import Env, Step
from ramet.core.errors import InputError
from ramet.core.message import Message
from ramet.core.score import Score
from ramet.core.task import Task

_PUNCTUATION = " \t\r.,;:!*`'\""
_LONGEST_ACTION = 500


@dataclass(frozen=True)
class Outcome:
    """What one valid action did."""

    reward: float = 0.0
    ending: str = ""
    """How the game ended, in a word or two. Empty while it goes on."""
    success: bool = False
    effective: bool = True
    """It changed something, as walking into a wall does not."""
    truncated: bool = False
    """The ending was a limit, not a win or a loss."""


class Game(Env):
    """Write `start`, `rules`, `state` and `act`. The rest is optional.

    A reply holds up to `actions_per_turn` actions with `||` between them. It is `plain`, in an
    `answer` block, or has a `think` block before that. A turn with no action, or with an invalid
    one, also earns `malformed_reward`; its valid actions are still played.
    """

    actions: tuple[str, ...] = ()
    """Matched without regard to case. With none, `act` gets the text as it was written."""
    level_keys: tuple[str, ...] = ()
    """A task with these columns brings its own level. For any other, one is generated."""
    turns = 20
    """The default for `--max-turns`."""

    @validate_call
    def __init__(
        self,
        *,
        replies: Literal["plain", "answer", "think"] = "plain",
        actions_per_turn: PositiveInt = 1,
        max_actions: PositiveInt | None = None,
        malformed_reward: FiniteFloat = -0.1,
    ) -> None:
        self.replies, self.malformed_reward = replies, malformed_reward
        self.actions_per_turn, self.max_actions = actions_per_turn, max_actions

    def generate(self, rng: random.Random) -> dict[str, Any]:
        """A level, as data that JSON can hold."""
        return {}

    @abstractmethod
    def start(self, level: dict[str, Any]) -> None:
        """Set the level up, or raise `BrokenTask`. Take all chance from `self.rng`."""

    @abstractmethod
    def rules(self) -> str: ...

    @abstractmethod
    def state(self) -> str: ...

    @abstractmethod
    def act(self, action: str) -> Outcome | None:
        """`None` for an action that is not valid."""

    def legal(self) -> list[str]:
        """What may be played now, for restricted sampling and the random baseline."""
        return list(self.actions)

    def scripted(self) -> str | None:
        """A good player's next action, for the scripted baseline and for demonstrations."""
        return None

    def reset(self, task: Task, seed: int) -> list[Message]:
        self.rng, self.played = random.Random(seed), 0
        given = self.level_keys and all(task.data.get(key) is not None for key in self.level_keys)
        self.start(task.data if given else task.data | self.generate(self.rng))
        return [
            {"role": "system", "content": f"{self.rules()} {self._how_to_reply()}"},
            {"role": "user", "content": self.state(), "state": True},
        ]

    def step(self, message: Message) -> Step:
        outcomes: list[Outcome | None] = []
        last = Outcome()
        for text in self._written(message["content"]):
            action = self._named(text)
            outcomes.append(outcome := self.act(action) if action else None)
            if outcome:
                last, self.played = outcome, self.played + 1
            if last.ending or self.played == self.max_actions:
                break
        valid = [outcome for outcome in outcomes if outcome]
        malformed = not valid or len(valid) < len(outcomes)
        reward = sum(outcome.reward for outcome in valid) + malformed * self.malformed_reward
        spent = not last.ending and self.played == self.max_actions
        return Step(
            "That was not a valid action.\n" * malformed + self.state(),
            Score(reward, last.success),
            done=bool(last.ending),
            truncated=spent or last.truncated,
            ending="action limit" if spent else last.ending,
            counts={
                "actions": max(len(outcomes), 1),
                "valid_actions": len(valid),
                "effective_actions": sum(outcome.effective for outcome in valid),
            },
        )

    def choices(self) -> list[str]:
        if self.replies == "think":
            raise InputError("--legal-only leaves no room to think; use replies=plain or answer")
        tagged = self.replies == "answer"
        return [f"<answer>{action}</answer>" if tagged else action for action in self.legal()]

    def demonstration(self) -> str | None:
        if (action := self.scripted()) is None or self.replies == "plain":
            return action
        return "<think></think>" * (self.replies == "think") + f"<answer>{action}</answer>"

    def fork(self) -> Self:
        """A copy that shares nothing with this game, its random state included."""
        return copy.deepcopy(self)

    def _how_to_reply(self) -> str:
        count = self.actions_per_turn
        what = "one action" if count == 1 else f"up to {count} actions, with || between them"
        how = {
            "plain": f"Reply with {what}",
            "answer": f"Reply in <answer></answer> with {what}",
            "think": f"Think in <think></think>, then reply in <answer></answer> with {what}",
        }[self.replies]
        budget = f" You have {self.max_actions} actions in all." if self.max_actions else ""
        return how + (f": {', '.join(self.actions)}." if self.actions else ".") + budget

    def _written(self, reply: str) -> list[str]:
        text = answer_block(reply)
        if self.replies == "plain" and text is None:
            # A prefill such as `Move:` is part of the reply.
            text = visible(reply).partition("\n")[0].rpartition(":")[2]
        if not text or (self.replies == "think" and think_blocks(reply) != 1):
            return []
        pieces = (piece.strip() for piece in text.split("||"))
        return [piece for piece in pieces if piece][: self.actions_per_turn]

    def _named(self, text: str) -> str | None:
        if not self.actions:
            return text if len(text) <= _LONGEST_ACTION else None
        spellings = text.casefold(), text.strip(_PUNCTUATION).casefold()
        return next((action for action in self.actions if action.casefold() in spellings), None)

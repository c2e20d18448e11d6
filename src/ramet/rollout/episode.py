"""Playing episodes. Each advances on its own, and a fault ends only the one that it hit."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ramet.core.env import Env, SingleTurn, Step
from ramet.core.errors import BrokenTask, InputError, describe
from ramet.core.message import Message, as_messages, clip
from ramet.core.sampling import derive_seed
from ramet.core.score import Score, as_score, finite_values, total
from ramet.core.task import ENV, Task
from ramet.core.threads import UserCode
from ramet.core.tree import Episode, Reward, Tree, Turn
from ramet.rollout.policy import ContextFull, Policy


@dataclass(frozen=True)
class Rules:
    """How an episode is played and scored."""

    make_env: Callable[[], Env] = SingleTurn
    reward: Reward | None = None
    """Scores the finished episode, on top of what the environment paid along the way."""
    max_turns: int = 1
    max_observation_chars: int = 4000
    step_timeout: float | None = None
    failure_reward: float | None = None
    """What an episode earns, in place of failing, when a reply breaks the environment or reward."""
    legal_only: bool = False
    cheap_to_start: bool = False
    """Whether the environment may be reset just to look at a task."""
    variants: Mapping[str, "Rules"] = field(default_factory=dict)
    """In a mix, each environment's own rules."""

    def of(self, task: Task) -> "Rules":
        if not self.variants:
            return self
        if (name := str(task.data.get(ENV))) not in self.variants:
            raise InputError(f"the task's {ENV} must be one of {', '.join(self.variants)}")
        return self.variants[name]


async def independent(task: Task, rules: Rules, policy: Policy, *, samples: int, seed: int) -> Tree:
    """A tree of separate episodes. They share the environment's seed, and nothing else random."""
    plays = [play(task, rules, policy, seed, derive_seed(seed, i)) for i in range(samples)]
    tree = Tree(task)
    for episode in await asyncio.gather(*plays):
        tree.graft(episode)
    return tree


async def play(task: Task, rules: Rules, policy: Policy, env_seed: int, seed: int) -> Tree:
    """One episode, as a tree with a single path."""
    rules = rules.of(task)
    tree, call, env = Tree(task), UserCode(rules.step_timeout), None
    scores: list[Score] = []
    culprit = "the environment"
    with policy.engine.episode():
        try:
            env = await call(rules.make_env)
            inputs, limit = opening(task, await call(env.reset, task, env_seed)), "turn limit"
            for number in range(rules.max_turns):
                choices = await _choices(env, call) if rules.legal_only else ()
                culprit = "sampling"
                parent, turn_seed = number - 1 if number else None, derive_seed(seed, number)
                try:
                    turn = await policy.act(tree, parent, inputs, turn_seed, choices)
                except ContextFull:
                    if parent is None:
                        raise
                    limit = "context limit"
                    break
                tree.add(turn)

                culprit = "the environment"
                step = await take_step(env, call, turn.message or {})
                scores.append(as_score(step.reward))
                turn.reward, turn.counts = scores[-1].value, finite_values(step.counts)
                inputs = _observed(step, rules.max_observation_chars)
                if step.done or step.truncated:
                    limit = "truncated" if step.truncated else "token limit"
                    break

            last = tree.turns[-1]
            finished = step.done and not step.truncated and last.finish != "length"
            last.closing, last.status = inputs, "done" if finished else "truncated"
            last.ending = str(step.ending) or ("done" if finished else limit)
            last.cut_off = (step.truncated or not step.done) and not rules.reward
            last.score = total(scores)
            if rules.reward:
                culprit = "the reward"
                scores.append(as_score(await call(rules.reward, task, Episode(tree.turns))))
                last.score = total(scores)
        except Exception as error:
            replied = tree.turns and culprit != "sampling" and not isinstance(error, BrokenTask)
            _fail(
                tree,
                f"{culprit} failed: {describe(error)}",
                rules.failure_reward if replied else None,
            )
        finally:
            if close := getattr(env, "close", None):
                # The episode has its outcome; a fault in tidying up cannot change it.
                with suppress(Exception):
                    await call(close)
            call.close()
    return tree


async def take_step(env: Any, call: UserCode, reply: Message) -> Step:
    """The environment gets a copy, so whatever it makes of the reply is never trained on."""
    message = dict(reply)
    if tidy := getattr(env, "tidy", None):
        message["content"] = await call(tidy, message["content"])
    step = await call(env.step, message)
    if not isinstance(step, Step):
        raise TypeError(f"step() must return a ramet.Step, not {step!r:.80}")
    return step


def opening(task: Task, observation: object) -> list[Message]:
    """The first messages: what `reset` returned, or else the task's own."""
    messages = task.messages if observation is None else as_messages(observation)
    if not messages:
        raise ValueError("the task has no prompt, and reset() returned no opening messages")
    return messages


async def _choices(env: Any, call: UserCode) -> list[str]:
    choices = await call(env.choices) if hasattr(env, "choices") else None
    if not (isinstance(choices, list | tuple) and choices):
        raise InputError("--legal-only needs choices() to list at least one reply")
    return list(map(str, choices))


def _fail(tree: Tree, cause: str, reward: float | None) -> None:
    if not tree.turns:
        tree.add(Turn(inputs=tree.task.messages))
    last = tree.turns[-1]
    if reward is None:
        last.status, last.ending, last.score, last.error = "failed", "failed", None, cause
    else:
        last.status, last.ending, last.score = "done", "fault", Score(reward, False, reason=cause)


def _observed(step: Step, limit: int) -> list[Message]:
    messages = as_messages(step.observation)
    if not messages and not (step.done or step.truncated):
        raise ValueError("step() returned neither an observation nor done=True")
    return [message | {"content": clip(message["content"], limit)} for message in messages]

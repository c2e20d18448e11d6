"""Playing episodes. Each advances on its own, and a fault ends only the one that it hit."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ramet.core.env import Env, SingleTurn, Step
from ramet.core.errors import describe
from ramet.core.message import Message, as_messages, clip
from ramet.core.sampling import derive_seed
from ramet.core.score import Score, as_score, total
from ramet.core.task import Task
from ramet.core.tree import Episode, Reward, Tree, Turn
from ramet.rollout.policy import ContextFull, Policy
from ramet.core.threads import UserCode


@dataclass(frozen=True)
class Rules:
    """How an episode is played and scored."""

    make_env: Callable[[], Env] = SingleTurn
    reward: Reward | None = None
    """Scores the finished episode, on top of what the environment paid along the way."""
    max_turns: int = 1
    max_observation_chars: int = 4000
    step_timeout: float | None = None


async def independent(task: Task, rules: Rules, policy: Policy, *, samples: int, seed: int) -> Tree:
    """A tree of separate episodes. They share the environment's seed, and nothing else random."""
    plays = [play(task, rules, policy, seed, derive_seed(seed, i)) for i in range(samples)]
    tree = Tree(task)
    for episode in await asyncio.gather(*plays):
        tree.graft(episode)
    return tree


async def play(task: Task, rules: Rules, policy: Policy, env_seed: int, seed: int) -> Tree:
    """One episode, as a tree with a single path."""
    tree, call, env = Tree(task), UserCode(rules.step_timeout), None
    scores: list[Score] = []
    culprit = "the environment"
    with policy.engine.episode():
        try:
            env = await call(rules.make_env)
            inputs = opening(task, await call(env.reset, task, env_seed))
            for number in range(rules.max_turns):
                culprit = "sampling"
                parent = number - 1 if number else None
                try:
                    turn = await policy.act(tree, parent, inputs, derive_seed(seed, number))
                except ContextFull:
                    if parent is None:
                        raise
                    break
                tree.add(turn)

                culprit = "the environment"
                step = checked(await call(env.step, dict(turn.message or {})))
                scores.append(as_score(step.reward))
                turn.reward = scores[-1].value
                inputs = _observed(step, rules.max_observation_chars)
                if step.done or step.truncated:
                    break

            last = tree.turns[-1]
            last.closing = inputs
            finished = step.done and not step.truncated and last.finish != "length"
            last.status = "done" if finished else "truncated"
            last.score = total(scores)
            if rules.reward:
                culprit = "the reward"
                scores.append(as_score(await call(rules.reward, task, Episode(tree.turns))))
                last.score = total(scores)
        except Exception as error:
            if not tree.turns:
                tree.add(Turn(inputs=task.messages))
            tree.turns[-1].status, tree.turns[-1].score = "failed", None
            tree.turns[-1].error = f"{culprit} failed: {describe(error)}"
        finally:
            if close := getattr(env, "close", None):
                # The episode has its outcome; a fault in tidying up cannot change it.
                with suppress(Exception):
                    await call(close)
            call.close()
    return tree


def opening(task: Task, observation: object) -> list[Message]:
    """The first messages: what `reset` returned, or else the task's own."""
    messages = task.messages if observation is None else as_messages(observation)
    if not messages:
        raise ValueError("the task has no prompt, and reset() returned no opening messages")
    return messages


def checked(step: object) -> Step:
    if not isinstance(step, Step):
        raise TypeError(f"step() must return a ramet.Step, not {step!r:.80}")
    return step


def _observed(step: Step, limit: int) -> list[Message]:
    messages = as_messages(step.observation)
    if not messages and not (step.done or step.truncated):
        raise ValueError("step() returned neither an observation nor done=True")
    return [message | {"content": clip(message["content"], limit)} for message in messages]

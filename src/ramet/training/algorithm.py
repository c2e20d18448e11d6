"""A config's algorithm, put together from the pure functions in `learn/`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ramet.config.schema import Config
from ramet.core.errors import InputError, describe
from ramet.core.tree import Tree
from ramet.learner import credit, filters, gae
from ramet.learner.loss import LOSSES
from ramet.learner.objective import Objective, try_out
from ramet.learner.paths import Floats, Key, Path, less_kl, overlong
from ramet.learner.schedule import Schedule
from ramet.rollout.search.ranking import best
from ramet.runtime.job.job import Job
from ramet.runtime.registry.algorithm import WITH_CRITIC, own_function


class Algorithm:
    """A user's own functions are loaded here, and the loss is tried, before the model is."""

    def __init__(self, job: Job) -> None:
        self.config = config = job.config
        self.has_critic = config.credit in WITH_CRITIC
        self._own_credit = own_function(config, "credit", job.objects.get("credit"))
        if own_loss := own_function(config, "loss", job.objects.get("loss")):
            try:
                try_out(own_loss)
            except Exception as error:
                raise InputError(f"--loss {config.loss}: {describe(error)}") from error
        turns = max(each.config.max_turns or 1 for each in (job, *job.variants.values()))
        self.objective = Objective(
            loss=own_loss or LOSSES[config.loss],
            clip=config.clip,
            clip_high=config.clip_high,
            average=config.loss_average,
            constant=config.max_new_tokens * turns,
            importance_cap=None if config.credit == "best" else config.importance_cap,
            entropy_bonus=config.entropy_bonus,
            value_weight=config.critic.weight * self.has_critic,
            value_clip=config.critic.clip,
            supervised=config.credit == "best",
        )

    def kept(self, trees: Sequence[Tree]) -> list[Tree]:
        """The groups to train on. The others are in no baseline and no denominator."""
        config = self.config
        if config.dynamic_sampling:
            varied = [tree for tree in trees if filters.spread(tree)]
            trees = (varied or trees)[: config.tasks_per_step]
        spreads = list(map(filters.spread, trees))
        if config.keep_spread:
            return [trees[index] for index in filters.top_p(spreads, config.keep_spread)]
        return [trees[index] for index in filters.top_share(spreads, config.keep_groups)]

    def advantages(
        self,
        paths: list[Path],
        values: Mapping[Key, Floats] = {},
        tails: Mapping[Key, float] = {},
        k1: Mapping[Key, Floats] = {},
        kl: float = 0.0,
    ) -> dict[Key, Floats]:
        """For each turn that gets loss, one a token. They are not yet whitened."""
        config = self.config
        kind, scope = config.advantage, config.normalize_by
        if self._own_credit:
            return _own_advantages(self._own_credit, paths, f"--credit {config.credit}")
        if config.credit == "best":
            return _of_the_best(paths, config.keep_best)
        if config.overlong:
            paths = [overlong(path, config.overlong, config.overlong_penalty) for path in paths]
        if by_token := config.credit not in ("group", "tree"):
            totals = credit.normalized_totals(paths, kind, scope)
            paths = [path.totalling(total) for path, total in zip(paths, totals, strict=True)]
        paths = [less_kl(path, k1, kl) for path in paths]
        if by_token:
            return gae.estimate(paths, self._estimator(), values, tails)

        if config.credit == "tree":
            each = credit.by_subtree(paths, kind, scope)
        elif config.rewards_at == "turn":
            each = credit.by_turn(paths, kind, scope, config.discount)
        else:
            each = credit.by_episode(paths, kind, scope)
        sizes = {k: len(own) for p in paths for k, own in zip(p.keys, p.rewards, strict=True)}
        return {key: np.full(sizes[key], advantage) for key, advantage in each.items()}

    def _estimator(self) -> gae.Estimator:
        config = self.config
        # With no critic and a lambda of 1, GAE is the discounted return.
        gamma, lam = config.gamma, config.gae_lambda if self.has_critic else 1.0
        if config.credit == "bi-level-gae":
            return partial(gae.bi_level, gamma=gamma, lam=lam, turn_gamma=config.discount)
        return partial(gae.token_level, gamma=gamma, lam=lam)


def make_schedule(config: Config, tasks: int, seconds_spent: float = 0.0) -> Schedule:
    """That of RL, which gets what the supervised phase has left of `--minutes`."""
    return Schedule(
        steps=math.inf if config.steps is None else config.steps,
        tasks=(config.epochs or math.inf) * tasks,
        tokens=config.total_tokens or math.inf,
        seconds=max((config.minutes or math.inf) * 60 - seconds_spent, 1e-9),
        warmup=config.warmup_steps,
        decay=config.lr_decay or float(config.lr_schedule is not None),
        shape=config.lr_schedule or "linear",
    )


def _of_the_best(paths: list[Path], keep: int) -> dict[Key, Floats]:
    """1 for each token of a tree's best successes. The rest get no loss, and are not counted."""
    trees = {path.keys[0][0]: path.tree for path in paths}
    chosen = {(number, leaf) for number, tree in trees.items() for leaf in best(tree, keep)}
    return {
        key: np.ones_like(rewards)
        for path in paths
        if path.trained and path.keys[-1] in chosen
        for key, rewards in zip(path.keys, path.rewards, strict=True)
    }


def _own_advantages(
    function: Callable[[Tree], Any], paths: list[Path], label: str
) -> dict[Key, Floats]:
    """Whatever the function says, a failed or masked episode gets no loss."""
    trained = {key for path in paths if path.trained for key in path.keys}
    advantages = {}
    for number, tree in {path.keys[0][0]: path.tree for path in paths}.items():
        try:
            if not isinstance(result := function(tree), Mapping):
                raise TypeError("it must return a dict from a turn's index to its advantage")
            for index, given in result.items():
                own, count = np.asarray(given, float), len(tree.turns[index].sampled_ids)
                if own.shape not in ((), (count,)) or not np.isfinite(own).all():
                    raise ValueError(f"turn {index} needs one finite number, or {count}")
                if (number, index) in trained:
                    advantages[number, index] = np.broadcast_to(own, count)
        except Exception as error:
            raise InputError(f"{label}, on {tree.task.origin}: {describe(error)}") from error
    return advantages

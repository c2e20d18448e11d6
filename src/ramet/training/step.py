"""One step of learning: measure the samples, give them credit, and update the weights."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ramet.core.errors import InputError
from ramet.core.sampling import derive_seed
from ramet.core.timing import timed
from ramet.core.tree import Tree
from ramet.learner.batch import Sample, make_batch, mini_batches, samples_of
from ramet.learner.credit import whitened
from ramet.learner.gae import explained_variance
from ramet.learner.loss import k3, likelihood
from ramet.learner.objective import Objective
from ramet.learner.paths import Floats, Key, Path, paths_of
from ramet.runs.checkpoints import Checkpoint, Damaged, name_of
from ramet.runtime.local_learner import Learners
from ramet.runtime.samplers.sampler import Sampler
from ramet.training.algorithm import Algorithm
from ramet.training.logprob_check import probe


class Trainer:
    """It starts by giving `sampler` the learner's weights, and seeing that the two then agree."""

    def __init__(
        self,
        algorithm: Algorithm,
        sampler: Sampler,
        learner: Learners,
        checkpoint: Checkpoint | None,
        in_sft: bool = False,
    ) -> None:
        self.algorithm, self.sampler, self.learner = algorithm, sampler, learner
        self.config = config = algorithm.config
        self.sft_lr = 10 * config.lr if config.sft_lr is None else config.sft_lr
        self._sft_steps = checkpoint.sft_step if checkpoint else 0
        self._version = -1
        if in_sft:
            learner.begin_phase(self.sft_lr)
        elif checkpoint and checkpoint.sft_step and config.kl:
            learner.load(_end_of_sft(checkpoint).path)
            learner.begin_phase(config.lr)
        if checkpoint:
            learner.load(checkpoint.path)
        self.sync_sampler(checkpoint.step if checkpoint else 0)
        probe(config, sampler, learner)

    def sync_sampler(self, step: int) -> None:
        """Give the sampler the weights after this RL step. Their version counts both phases."""
        if (version := self._sft_steps + step) != self._version:
            self.sampler.update(self.learner, version)
            self._version = version

    def imitate(
        self, trees: list[Tree], step: int, rate: float, changing: Callable[[], object]
    ) -> dict[str, Any]:
        """One supervised update: the plain likelihood of the trees' replies, averaged by token."""
        batch = make_batch(replace(each, advantage=1.0) for each in samples_of(trees).values())
        objective = Objective(likelihood, supervised=True)
        seed = derive_seed(self.config.seed, "sft", step)
        loss = self.learner.differentiate(batch, objective, None, None, seed).metrics()["loss"]
        changing()
        norms = self.learner.step(rate)
        return {
            "loss": loss,
            "grad_norm": norms and norms["policy"],
            "lr": rate * self.sft_lr,
            "tokens_trained": batch.tokens,
        }

    def begin_rl(self, sft_steps: int) -> None:
        self._sft_steps = sft_steps
        self.learner.begin_phase(self.config.lr)
        self.sync_sampler(0)

    def learn(
        self, trees: list[Tree], step: int, rate: float, kl: float, changing: Callable[[], object]
    ) -> dict[str, Any]:
        """`rate` is the share of the learning rates. `changing` is called before weights change."""
        config, before = self.config, self.learner.tokens_computed
        reused = self.learner.tokens_reused
        trees = self.algorithm.kept(trees)
        samples, metrics = self._credited(trees, kl)
        for (tree, turn), sample in samples.items():
            own = np.atleast_1d(sample.advantage).round(4).tolist()
            trees[tree].turns[turn].advantages = own[:1] if len(set(own)) == 1 else own
        if config.staleness:
            ages = [
                self._version - turn.version for t in trees for turn in t.turns if turn.sampled_ids
            ]
            metrics |= {"staleness": fmean(ages or [0]), "staleness_max": max(ages, default=0)}
        objective = replace(self.algorithm.objective, kl=kl if config.kl_in == "loss" else 0.0)
        rows = self._updates(samples, objective, derive_seed(config.seed, step), rate, changing)
        for name in dict.fromkeys(name for row in rows for name in row):
            metrics[name] = fmean(row[name] for row in rows if name in row)
        metrics = dict.fromkeys(("loss", "grad_norm", "clip_share", "update_kl")) | metrics
        return metrics | {
            # After the first update, the weights are no longer the sampler's.
            "logprob_gap": rows[0]["logprob_gap"] if rows and config.credit != "best" else None,
            "updates": sum("grad_norm" in row for row in rows),
            "updates_skipped": sum("grad_norm" not in row for row in rows),
            "groups_trained": len(trees),
            "tokens_computed": self.learner.tokens_computed - before,
            "tokens_reused": self.learner.tokens_reused - reused,
            "lr": rate * config.lr,
        }

    def _credited(self, trees: list[Tree], kl: float) -> tuple[dict[Key, Sample], dict[str, Any]]:
        config, learner = self.config, self.learner
        paths = paths_of(trees, mask_truncated=config.mask_truncated)
        scored = {key for path in paths for key in path.keys}
        samples = {key: sample for key, sample in samples_of(trees).items() if key in scored}
        if config.credit == "best":
            # The likelihood of a path is the same whether it was drawn, picked greedily or written.
            samples = {k: replace(s, temperature=1.0, candidates=None) for k, s in samples.items()}
        drawn = {key: sample for key, sample in samples.items() if sample.temperature}
        metrics: dict[str, Any] = {"kl": None, "explained_variance": None}

        reference: dict[Key, Floats] = {}
        k1: dict[Key, Floats] = {}
        if config.kl and drawn:
            reference = _measured(partial(learner.logprobs, reference=True), drawn)
            policy = {key: np.array(sample.logprobs) for key, sample in drawn.items()}
            # Normalising could blow the sampler's rounding up into whole advantages.
            if config.kl_in == "reward" or config.credit == "best":
                policy = _measured(learner.logprobs, drawn)
            if config.kl_in == "reward":
                k1 = {key: policy[key] - reference[key] for key in drawn}
            divergence = k3(*(torch.from_numpy(_joined(each)) for each in (policy, reference)))
            metrics |= {"kl": float(divergence.mean()), "kl_weight": kl}

        values = _measured(learner.values, samples) if self.algorithm.has_critic else {}
        advantages = self.algorithm.advantages(paths, values, self._tails(paths, values), k1, kl)
        advantages = {key: own for key, own in advantages.items() if key in drawn}
        returns = {key: own + values[key] for key, own in advantages.items() if values}
        if returns:
            estimates = _joined({key: values[key] for key in returns})
            metrics["explained_variance"] = explained_variance(estimates, _joined(returns))
        return {
            key: replace(
                drawn[key],
                advantage=own,
                reference=reference.get(key),
                values=values.get(key),
                returns=returns.get(key),
            )
            for key, own in (whitened(advantages) if config.whiten else advantages).items()
        }, metrics

    def _tails(self, paths: list[Path], values: Mapping[Key, Floats]) -> dict[Key, float]:
        """The value of the prompt that would have come next; failing that, of the last token."""
        cut = [path for path in paths if self.config.critic.bootstrap and path.turns[-1].cut_off]
        tails = {path.keys[-1]: float(values[path.keys[-1]][-1]) for path in cut}
        prompts = {p.keys[-1]: self.sampler.next_prompt(p.tree, p.keys[-1][1]) for p in cut}
        # A value belongs to the token that follows, whichever that is.
        ahead = {key: Sample(np.array([*ids, 0]), [0.0]) for key, ids in prompts.items() if ids}
        return tails | {k: float(v[0]) for k, v in _measured(self.learner.values, ahead).items()}

    def _updates(
        self,
        samples: Mapping[Key, Sample],
        objective: Objective,
        seed: int,
        rate: float,
        changing: Callable[[], object],
    ) -> list[dict[str, float]]:
        config, learner, rng = self.config, self.learner, random.Random(seed)
        hands = mini_batches(samples, config.mini_batches, rng)
        batches = [make_batch(hand, run_all=objective.needs_every_token) for hand in hands]
        # Measured on the very tries that will be differentiated, so that rounding cancels out.
        measure = objective.own_old and len(batches) * config.update_epochs > 1
        work = [(batch, learner.logprobs(batch.samples) if measure else None) for batch in batches]
        rows: list[dict[str, float]] = []
        for _ in range(config.update_epochs):
            for batch, old in rng.sample(work, len(work)):
                again = objective.needs_now(measure, moved=bool(rows))
                now = learner.logprobs(batch.samples) if again else old
                with timed("learning: tries, and waiting for ranks"):
                    terms = learner.differentiate(batch, objective, old, now, seed + len(rows))
                rows.append(row := terms.metrics())
                changing()
                with timed("learning: optimiser"):
                    norms = learner.step(rate)
                if norms:
                    row["grad_norm"] = norms.pop("policy")
                    row |= {"critic_grad_norm": math.hypot(*norms.values())} if norms else {}
        return rows


def _end_of_sft(checkpoint: Checkpoint) -> Checkpoint:
    try:
        return Checkpoint.verified(checkpoint.path.with_name(name_of(0, checkpoint.sft_step)))
    except Damaged as error:
        raise InputError(f"{error}, and it holds the reference model of --kl") from error


def _measured(
    measure: Callable[[list[Sample]], Tensor], samples: Mapping[Key, Sample]
) -> dict[Key, Floats]:
    if not samples:
        return {}
    with timed("learning: logits of reference, critic or old policy"):
        numbers = measure(list(samples.values())).cpu().double().numpy()
    edges = np.cumsum([len(sample.logprobs) for sample in samples.values()])
    return dict(zip(samples, np.split(numbers, edges[:-1]), strict=True))


def _joined(parts: Mapping[Key, Floats]) -> Floats:
    return np.concatenate(list(parts.values()))

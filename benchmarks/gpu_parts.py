"""The measurements of `gpu.py`, which runs each of them in a process of its own."""

import argparse
import asyncio
import gc
import importlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import random_model
import torch
import workload
from gpu import record
from torch.profiler import profile
from transformers import AutoModelForCausalLM

import ramet
from ramet.config.schema import Config
from ramet.core.sampling import Sampling
from ramet.engines.engine import Completion
from ramet.engines.local.engine import LocalEngine
from ramet.learner.batch import Batch, Sample
from ramet.learner.learner import Learner
from ramet.learner.objective import Objective
from ramet.model.device import Device
from ramet.model.load import load_model
from ramet.model.model import Model
from ramet.model.source import Source
from ramet.model.trie import TokenTrie
from ramet.runtime.job.job import Job
from ramet.runtime.memory import Estimate
from ramet.runtime.placement import make_learner

DEVICE = Device.named()
ON_GPU = DEVICE.torch.type == "cuda"
DTYPE = str(DEVICE.dtype()).removeprefix("torch.")
PROMPT = 140
PEERS = {
    "trl": {
        "short": ["generate 32", "generate 64", "continuous 32", "continuous-graphs 32"],
        "schema": ["generate 8", "generate 16", "continuous 8", "continuous-graphs 8"],
    },
    "flat": {"short": ["generate 32", "generate 64"], "schema": ["generate 8", "generate 16"]},
}
"""The settings tried: the way to sample, and the episodes in a micro-batch."""
RECIPES = {"math-24gb": (24 * 10**9, 4), "math-80gb": (80 * 2**30, 5)}
"""The card's bytes, and the tasks in the step."""


def model(args: argparse.Namespace) -> Iterator[dict]:
    if not (ON_GPU or args.rehearse):
        sys.exit("torch sees no GPU. To try the script itself, add --rehearse.")
    # Training all of Qwen3-1.7B's weights takes 40 GB.
    large = DEVICE.memory().total > 44e9
    shape = "tiny" if args.rehearse else "qwen3-1.7b" if large else "qwen3-0.6b"
    random_model.save(shape, DEVICE.torch, DEVICE.dtype(), Path(args.model))
    name = torch.cuda.get_device_name() if ON_GPU else str(DEVICE)
    packages = {name: version(name) for name in ("torch", "transformers", "trl")}
    yield {"device": name, "cores": os.cpu_count(), "shape": shape, "dtype": DTYPE} | packages


def exactness(args: argparse.Namespace) -> Iterator[dict]:
    """Against each path on its own, through the model's eager attention in float32."""

    def plain(dtype: str, samples: list[Sample]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        options = {"dtype": dtype, "attn_implementation": "eager"}
        module = AutoModelForCausalLM.from_pretrained(args.model, **options).to(DEVICE.torch)
        logprobs, tokens = [], sum(len(sample.logprobs) for sample in samples)
        for sample in samples:
            ids, count = torch.tensor(sample.ids, device=DEVICE.torch), len(sample.logprobs)
            logits = module(ids[None, :-1], logits_to_keep=count).logits[0].float()
            own = logits.log_softmax(-1)[range(count), ids[-count:]]
            (-sample.advantage * own.sum() / tokens).backward()
            logprobs.append(own.detach())
        return torch.cat(logprobs), [weight.grad for weight in module.parameters()]

    def error(found: list[torch.Tensor], exact: list[torch.Tensor]) -> float:
        squares = sum((a - b).square().sum() for a, b in zip(found, exact, strict=True))
        return float(squares / sum(b.square().sum() for b in exact)) ** 0.5

    for dtype in dict.fromkeys(("float32", DTYPE)):
        ours = load_model(Source(args.model), dtype=dtype)
        prompts = _prompts(ours, 3, 4)
        drawn = _sample(engine := LocalEngine(ours), prompts, args.reply // 6)
        samples = _samples(prompts, drawn)
        sampled = torch.tensor(np.concatenate([out.logprobs for out in drawn]), device=DEVICE.torch)
        # Several micro-batches, so that the keys which they share are put to the test.
        learner = Learner(ours, micro_batch_tokens=PROMPT + args.reply // 2)
        learnt = learner.logprobs(samples)
        learner.backward(
            Batch(samples, len(learnt)), Objective(lambda t: -t.advantages * t.logprobs)
        )
        logprobs, gradient = plain("float32", samples)
        found = {
            "sampler_logprobs": float((sampled - logprobs).abs().mean()),
            "learner_logprobs": float((learnt - logprobs).abs().mean()),
            "gradient": error([weight.grad for weight in ours.module.parameters()], gradient),
        }
        limits = dict.fromkeys(found, 1e-4)
        if dtype != "float32":  # Rounding may cost no more than twice what it costs transformers.
            theirs = plain(dtype, samples)
            gap = float((theirs[0] - logprobs).abs().mean())
            limits = dict.fromkeys(found, 2 * gap) | {"gradient": 2 * error(theirs[1], gradient)}
        graphs = getattr(engine.runner, "records", False)
        yield {"dtype": dtype, "errors": found, "limits": limits, "graphs": graphs}
        assert all(found[name] <= limits[name] for name in found) and graphs == ON_GPU
        del ours, engine, learner, gradient
        _free()


def memory(args: argparse.Namespace) -> Iterator[dict]:
    work = workload.Workload("short", model=args.model)
    options = {"model": args.model, "max_new_tokens": args.reply, "lora_rank": args.lora or None}
    estimate = Estimate.of(Config(**options), training=True, prompt=PROMPT)
    with tempfile.TemporaryDirectory() as out:
        ramet.train(
            **options,
            data=[{"prompt": chat} for chat in work.chats],
            reward=lambda task, episode: workload.reward(episode.reply),
            held_out=0,
            steps=4,
            ignore_eos=True,
            keep_checkpoints=0,
            out=out,
        )
        rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    found = {"lora_rank": args.lora, "estimate_gb": estimate.peak / 1e9} | _peaks()
    yield found | {"step_seconds": statistics.median(row["seconds"] for row in rows[1:])}


def recipes(args: argparse.Namespace) -> Iterator[dict]:
    """A step with replies of full length, and as many tasks as about fill the KV cache once."""
    card, tasks = RECIPES[args.recipe]
    # What a card of that size lacks is taken away, and so is not counted.
    lacking = max(DEVICE.memory().total - card, 0) * ON_GPU
    ballast = torch.empty(lacking, dtype=torch.uint8, device=DEVICE.torch)
    rows = [{"prompt": chat} for chat in workload.Workload("short", model=args.model).chats]
    options = {"model": args.model, "data": rows, "held_out": 0, "tasks_per_step": tasks}
    options |= {"ignore_eos": True, "mask_truncated": False, "reward_options": {}}
    options |= {"max_new_tokens": args.reply} if args.rehearse else {}
    job = Job.load(args.recipe, options)
    estimate = Estimate.of(job.config, training=True, prompt=PROMPT)

    def reward(task: ramet.Task, episode: ramet.Episode) -> float:
        return workload.reward(episode.reply)

    with ramet.Trainer(args.recipe, **options, reward=reward) as trainer:
        # AdamW's state exists only after an update.
        first = trainer.demonstrations([{"prompt": "w1", "completion": "w2"}])
        trainer.forward_backward(first, algorithm="sft")
        trainer.optim_step()
        start = time.perf_counter()
        trees = trainer.sample(rows[:tasks])
        sampled = time.perf_counter()
        metrics = trainer.forward_backward(trees)
        trainer.optim_step()
        DEVICE.synchronize()
        found = {"sample_seconds": sampled - start, "learn_seconds": time.perf_counter() - sampled}
    found["tokens_sampled"] = sum(len(turn.sampled_ids) for tree in trees for turn in tree.turns)
    found |= {"logprob_gap": metrics["logprob_gap"], "estimate_gb": estimate.peak / 1e9}
    yield {"recipe": args.recipe, "free_gb": estimate.free / 1e9} | found | _peaks(len(ballast))


def sampling(args: argparse.Namespace) -> Iterator[dict]:
    ours = load_model(Source(args.model))
    engine, planning = LocalEngine(ours, cache_bytes=2**33, batch_tokens=16384), []
    if plan := getattr(engine.runner, "plan", None):

        def timed_plan() -> int:
            start, size = time.perf_counter(), plan()
            planning.append(time.perf_counter() - start)
            return size

        engine.runner.plan = timed_plan
    for tasks, settings in ((8, {}), (8, {"top_k": 20, "top_p": 0.95}), (32, {})):
        prompts = _prompts(ours, tasks, 8)
        seconds = _seconds(lambda p=prompts, s=settings: _sample(engine, p, args.reply, **s), 2)
        yield {"sequences": len(prompts), **settings} | {
            "tokens_a_second": len(prompts) * args.reply / seconds,
            "ms_a_step": 1000 * seconds / args.reply,
            "planning_ms": 1000 * statistics.median(planning) if planning else None,
        }
        planning.clear()
    few, more = (_events(lambda n=n: _sample(engine, prompts, n)) for n in (4, 14))
    yield {f"{name}_a_step": (more[name] - few[name]) / 10 for name in few}


def learning(args: argparse.Namespace) -> Iterator[dict]:
    config = Config(model=args.model, max_new_tokens=args.reply, reuse_mb=0)
    sizes = Estimate.of(config, training=True, prompt=PROMPT).sizes
    learner = make_learner(Job("run", config), ours := load_model(Source(args.model)), None, sizes)
    replies = np.random.default_rng(1).integers(ours.vocab_size, size=(64, args.reply)).tolist()
    drawn = [Completion(ids, [-12.0] * args.reply) for ids in replies]
    samples = _samples(_prompts(ours, 8, 8), drawn)

    def step() -> None:
        learner.forward_backward(Batch(samples, 64 * args.reply), Objective(), None, None).metrics()
        learner.step(1.0)

    seconds, tokens = _seconds(step, 3), len(TokenTrie.merge([s.ids[:-1] for s in samples]))
    flops = 6 * tokens * sum(weight.numel() for weight in ours.module.parameters())
    found = {"tokens": tokens, "seconds": seconds, "teraflops": flops / seconds / 1e12}
    yield found | {"micro_batch_tokens": sizes.micro_batch_tokens} | _events(step)


def step(args: argparse.Namespace) -> Iterator[dict]:
    run = importlib.import_module(f"run_{args.trainer}").run
    settings = PEERS.get(args.trainer, {"short": [""], "schema": [""]})
    # The workloads take turns, so that each has a figure if the time runs out.
    for pair in list(zip(*settings.values(), strict=True))[: 1 if args.rehearse else None]:
        for name, setting in zip(settings, pair, strict=True):
            flags = [name, f"--model={args.model}", f"--dtype={DTYPE}", "--no-profile"]
            flags += [f"--steps={2 if args.rehearse else 5 if setting else 9}"]
            flags += map("{}={}".format, ("--generation", "--micro-batch"), setting.split())
            row = {"trainer": args.trainer, "workload": name, "setting": setting}
            # A peer's setting that does not fit this card is only not its best.
            with suppress(*[torch.OutOfMemoryError] * bool(setting)):
                found = run(*workload.arguments("", flags))
                row |= {k: statistics.median(found[k][1:]) for k in ("seconds", "sample_seconds")}
                row |= {k: found[k] for k in ("logprob_gap", "tokens_sampled") if k in found}
            yield row
            _free()


def _prompts(model: Model, tasks: int, samples: int) -> list[list[int]]:
    rows = np.random.default_rng(0).integers(model.vocab_size, size=(tasks, PROMPT))
    rows[:, :113] = rows[0, :113]
    return rows.repeat(samples, 0).tolist()


def _sample(engine: LocalEngine, prompts: list, tokens: int, **settings: float) -> list[Completion]:
    async def together() -> list[Completion]:
        await engine.update(None, 0)
        params = (Sampling(tokens, seed=n, **settings) for n in range(len(prompts)))
        return await asyncio.gather(*map(engine.sample, prompts, params))

    return asyncio.run(together())


def _samples(prompts: list[list[int]], drawn: list[Completion]) -> list[Sample]:
    pairs = enumerate(zip(prompts, drawn, strict=True))
    return [Sample(np.array(ids + out.ids), out.logprobs, n % 4 - 1.5) for n, (ids, out) in pairs]


def _seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after a warm-up."""
    found = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        DEVICE.synchronize()
        found.append(time.perf_counter() - start)
    return statistics.median(found[1:])


def _events(work: Callable[[], object]) -> dict[str, int]:
    """As CUDA's own trace counts them. A graph is one launch."""
    if not ON_GPU:
        return {}
    with profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        work()
    names = [event.name for event in trace.events()]
    return {
        "launches": sum(
            name.startswith(("cuLaunch", "cudaLaunch", "cudaGraphLaunch")) for name in names
        ),
        "reads": sum("DtoH" in name for name in names),
    }


def _peaks(ballast: int = 0) -> dict[str, float]:
    if not ON_GPU:
        return {}
    return {
        "allocated_gb": (torch.cuda.max_memory_allocated() - ballast) / 1e9,
        "reserved_gb": (torch.cuda.max_memory_reserved() - ballast) / 1e9,
    }


def _free() -> None:
    gc.collect()
    DEVICE.release_memory()


def main() -> None:
    known = model, exactness, memory, recipes, sampling, learning, step
    parts = {part.__name__: part for part in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--lora", action="store_const", const=16, default=0)
    parser.add_argument("--recipe", choices=RECIPES)
    parser.add_argument("--trainer", choices=["ramet", *PEERS])
    args = parser.parse_args()
    args.reply = 24 if args.rehearse else 192
    with redirect_stdout(sys.stderr):
        for row in parts[args.part](args):
            record(args.out, args.part, row)


if __name__ == "__main__":
    main()

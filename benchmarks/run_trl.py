"""Time `GRPOTrainer` on a workload, and print one JSON object."""

import argparse
import tempfile
import time

import torch
import workload
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.sample_seconds: list[float] = []

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self.start = time.perf_counter()

    def reward(self, completion_ids: list[list[int]], **columns: object) -> list[float]:
        self.sample_seconds.append(time.perf_counter() - self.start)
        self.tokens_sampled = sum(map(len, completion_ids))
        return list(map(workload.reward, completion_ids))

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.start)


def common_settings(args: argparse.Namespace, out: str) -> dict:
    """Those that every timed trainer of TRL's has."""
    return {
        "output_dir": out,
        "model_init_kwargs": {"dtype": args.dtype, "attn_implementation": args.attention},
        "use_cpu": not torch.cuda.is_available(),
        "bf16": args.dtype == "bfloat16",
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def run(args: argparse.Namespace, work: workload.Workload) -> dict:
    shape, stopwatch = work.shape, Stopwatch()
    method, adapter = workload.METHODS[args.method], None
    if rank := method.get("lora_rank"):
        adapter = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")

    def turns(prompts: list, trainer: GRPOTrainer) -> dict:
        """Each turn goes through the call that TRL's own loop over tools makes."""
        ids, mask = work.played(lambda rows: trainer._generate_single_turn(rows, None, {}, 1)[0])
        found = {"prompt_ids": work.prompts, "completion_ids": ids, "logprobs": None}
        return found | {"env_mask": [mask] * len(ids)}

    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            **common_settings(args, out),
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=len(work.prompts) // args.micro_batch,
            num_generations=shape.samples,
            max_completion_length=shape.new_tokens,
            generation_kwargs={"min_new_tokens": shape.new_tokens},
            use_transformers_continuous_batching=args.generation != "generate",
            transformers_continuous_batching_config={
                "use_cuda_graph": args.generation == "continuous-graphs",
                "auto_switch_to_flash": False,  # That would download a kernel.
            },
            # On an H100 it pads to 128 so that shapes repeat. Here they repeat anyway.
            pad_to_multiple_of=None,
            beta=method.get("kl", 0.0),
            learning_rate=workload.LEARNING_RATE,
            max_steps=args.steps,
            shuffle_dataset=False,
        )
        GRPOTrainer(
            model=work.model,
            reward_funcs=stopwatch.reward,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": work.chats * args.steps}),
            processing_class=work.tokenizer,
            peft_config=adapter,
            callbacks=[stopwatch],
            rollout_func=turns if shape.turns > 1 else None,
        ).train()
    names = ("seconds", "sample_seconds", "tokens_sampled")
    return {name: getattr(stopwatch, name) for name in names}


if __name__ == "__main__":
    workload.report(**run(*workload.arguments(__doc__)))

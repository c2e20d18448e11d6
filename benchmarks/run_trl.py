"""Time `GRPOTrainer` on the workload, and print one JSON object."""

import argparse
import json
import resource
import tempfile
import time

import workload
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def reward(completions: list[list[dict[str, str]]], **columns: object) -> list[float]:
    return [workload.reward(completion[0]["content"]) for completion in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--micro-batch", type=int, default=8)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--attention", default="sdpa")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(workload.MODEL)
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            output_dir=out,
            model_init_kwargs={"dtype": args.dtype, "attn_implementation": args.attention},
            use_cpu=True,
            bf16=args.dtype == "bfloat16",
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=workload.TASKS * workload.SAMPLES // args.micro_batch,
            num_generations=workload.SAMPLES,
            max_completion_length=workload.NEW_TOKENS,
            generation_kwargs={"min_new_tokens": workload.NEW_TOKENS},
            beta=0.0,
            learning_rate=workload.LEARNING_RATE,
            max_steps=args.steps,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            model=workload.MODEL,
            reward_funcs=reward,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": workload.prompts(tokenizer) * args.steps}),
            processing_class=tokenizer,
            callbacks=[stopwatch],
        ).train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"seconds": stopwatch.seconds, "peak_bytes": peak}))


if __name__ == "__main__":
    main()

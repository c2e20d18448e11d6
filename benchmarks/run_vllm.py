"""Time vLLM's sampling on a workload, with log-probabilities, and print one JSON object."""

import time

import psutil
import workload
from vllm import LLM, SamplingParams


def main() -> None:
    args, work = workload.arguments(__doc__)
    llm = LLM(
        workload.MODEL,
        dtype=args.dtype,
        max_model_len=2048,
        enable_prefix_caching=True,
        enforce_eager=args.attention == "eager",
    )
    settings = SamplingParams(
        max_tokens=work.shape.new_tokens, ignore_eos=True, logprobs=0, detokenize=False
    )

    def generate(rows: list[list[int]]) -> list[list[int]]:
        prompts = [{"prompt_token_ids": row} for row in rows]
        return [
            list(o.outputs[0].token_ids) for o in llm.generate(prompts, settings, use_tqdm=False)
        ]

    seconds = []
    for _ in range(args.steps):
        llm.reset_prefix_cache()  # As after new weights.
        start = time.perf_counter()
        work.played(generate)
        seconds.append(time.perf_counter() - start)
    own = psutil.Process()
    held = sum(process.memory_info().rss for process in (own, *own.children(recursive=True)))
    workload.report(sample_seconds=seconds, peak_bytes=held)


if __name__ == "__main__":
    main()

"""Use ramet's verifiers inside TRL's trainer.

pip install trl
python examples/in_trl.py
"""

import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from ramet.rewards import Gsm8kReward, for_trl, length_penalty


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 3) -> list[dict]:
    # The verifier finds its gold in the data set's `answer` column.
    sums = Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b}
            for a in range(11, 15)
            for b in range(21, 25)
        ]
    )
    with tempfile.TemporaryDirectory() as out:
        trainer = GRPOTrainer(
            model=model,
            train_dataset=sums,
            reward_funcs=[for_trl(Gsm8kReward()), for_trl(length_penalty(free=8, limit=24))],
            args=GRPOConfig(
                output_dir=out,
                reward_weights=[1.0, 0.2],
                max_steps=steps,
                max_completion_length=24,
                use_cpu=not torch.cuda.is_available(),
                bf16=False,
                logging_steps=1,
                save_strategy="no",
                report_to="none",
            ),
        )
        trainer.train()
    return trainer.state.log_history


if __name__ == "__main__":
    main()

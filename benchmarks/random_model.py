"""Random models with the shapes of real ones, and a tokenizer for them. Nothing is downloaded."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
SHAPES = {
    "qwen3-1.7b": _QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144},
    "qwen3-0.6b": _QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072},
    "lfm2-350m": {
        "model_type": "lfm2",
        "vocab_size": 65_536,
        "hidden_size": 1024,
        "intermediate_size": 6656,  # Its MLP makes 4,608 of that.
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
    },
    "tiny": _QWEN3
    | {"vocab_size": 2000, "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
}
_SPECIAL = ["<|im_end|>", "<|im_start|>", "<unk>", "system", "user", "assistant", "please"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


def module(shape: str, device: torch.device, dtype: torch.dtype, **sizes: int) -> PreTrainedModel:
    """The same weights for the same shape and device."""
    config = AutoConfig.for_model(**SHAPES[shape] | sizes, eos_token_id=0, bos_token_id=None)
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save(shape: str, device: torch.device, dtype: torch.dtype, folder: Path) -> None:
    """A folder for `--model`. Its tokenizer has a token for each of the words w0, w1 and so on."""
    words = [*_SPECIAL, *(f"w{n}" for n in range(SHAPES[shape]["vocab_size"] - len(_SPECIAL)))]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=_TEMPLATE,
    )
    tokenizer.save_pretrained(folder)
    module(shape, device, dtype).save_pretrained(folder)

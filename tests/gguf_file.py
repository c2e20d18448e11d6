"""A Llama-family model with a byte-level tokenizer, as the file that llama.cpp reads."""

import json

import gguf
from transformers import AutoModelForCausalLM, AutoTokenizer


def write(name, path):
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config, tokenizer = model.config, AutoTokenizer.from_pretrained(name)
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_block_count(config.num_hidden_layers)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_rope_freq_base(config.rope_parameters["rope_theta"])

    ids, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
    kinds = [gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in ids]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    out.add_token_types(kinds)
    out.add_token_merges([" ".join(pair) for pair in merges])
    out.add_eos_token_id(tokenizer.eos_token_id)
    out.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves, and llama.cpp its neighbouring pairs.
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        out.add_tensor(names.get_name(key, try_suffixes=[".weight"]), weight.detach().numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()

"""An Ollama Modelfile that gives a question the prompt that the run trained with."""

import json
import logging
import re

from ramet.rollout.renderer import Renderer
from ramet.runtime.job.job import Job
from ramet.runtime.registry.envs import databases_of

log = logging.getLogger(__name__)

GGUF = "model.gguf"
_QUESTION = "ramet0question0"
"""It passes through any chat template unchanged, and marks where the question goes."""


def modelfile(job: Job, renderer: Renderer, context: int) -> str:
    config, messages = job.config, [{"role": "user", "content": _opening(job)}]
    ids = renderer.render(messages).ids
    prefill = config.prefill if config.first_prefill is None else config.first_prefill
    prompt = renderer.tokenizer.decode(ids).removesuffix(prefill) + prefill
    ends = renderer.tokenizer.convert_ids_to_tokens(list(renderer.end_ids))
    settings = [
        ("temperature", "0"),
        ("repeat_penalty", "1"),
        ("num_predict", config.max_new_tokens),
    ]
    settings += [("num_ctx", min(context, max(4096, len(ids) + 2 * config.max_new_tokens)))]
    settings += [("stop", f'"{stop}"') for stop in (*renderer.stop, *ends) if '"' not in stop]
    template = "{{ .Prompt }}".join(map(_literal, prompt.split(_QUESTION)))
    lines = [f"FROM ./{GGUF}", f'TEMPLATE """{template}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in settings]
    if prefill:
        lines.insert(
            0,
            f"# Each reply goes on from {json.dumps(prefill)}. Put that before the output.",
        )
    return "\n".join(lines) + "\n"


def _opening(job: Job) -> str:
    """With the schema, where one schema serves every question."""
    if (config := job.with_database).env != "sql":
        return _QUESTION
    databases = databases_of(config)
    database, env = databases.catalog.db, databases()
    if not database or databases.context(database).is_too_large:
        log.warning(
            "This run shows each question its own schema, so the Modelfile has none. Send the "
            "whole message, as `ramet ask --json` shows it, or use `ramet serve`."
        )
        return _QUESTION
    context = databases.context(database)
    if config.sql.matching_values or config.sql.restrict_names or context.picks_comments:
        log.warning(
            "A Modelfile cannot look up a question's values or comments, or restrict names, as "
            "this run does. `ramet serve --engine llama.cpp` does that with this GGUF file."
        )
    return env.opening(database, context.schema.whole, _QUESTION)


def _literal(text: str) -> str:
    """Text that neither Go's templates nor a Modelfile's quotes read as their own."""
    return re.sub(r'\{(?=\{|\Z)|"(?="|\Z)', r"{{ `\g<0>` }}", text)

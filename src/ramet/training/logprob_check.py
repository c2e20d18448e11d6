"""Before training through an inference engine: are its log-probabilities the learner's?"""

from dataclasses import replace

import numpy as np

from ramet.config.schema import ENGINES
from ramet.core.errors import InputError
from ramet.learner.batch import Sample
from ramet.runtime.local_learner import Learners
from ramet.runtime.samplers.sampler import Sampler

MOST_GAP = 0.1
"""In nats per token. Rounding in bfloat16 gives about a quarter of it."""
_FOR_CUSTOM = "Return one for each id, under the distribution that it was drawn from"


def probe(
    sampler: Sampler, learner: Learners, engine: str, *, served: bool, supervised: bool
) -> None:
    if not (drawn := sampler.loop.run(sampler.tried_out())) or supervised:
        return
    # The engines' HTTP client takes long to import, and a local run needs none.
    from ramet.runtime.samplers.engines import engine_kind

    advice = engine_kind(engine, served=served).FOR_LOGPROBS if engine in ENGINES else _FOR_CUSTOM
    if any(len(out.logprobs) != len(out.ids) for _, _, out in drawn):
        raise InputError(f"{sampler} returns no log-probabilities. {advice}")
    for restricted in {bool(params.choices) for _, params, _ in drawn}:
        samples = [
            Sample(np.array(ids + out.ids), out.logprobs, 0.0, params.temperature, out.candidates)
            for ids, params, out in drawn
            if bool(params.choices) == restricted
        ]
        gap = _gap(learner, samples)
        raw = _gap(learner, [replace(s, temperature=1.0, candidates=None) for s in samples])
        if raw < min(0.9 * gap, MOST_GAP):
            what = "--legal-only" if restricted else "temperature"
            raise InputError(
                f"the log-probabilities of {sampler} are from before {what}, and so {gap:.2f} "
                f"from the learner's. {advice}"
            )
        if not gap < MOST_GAP:
            raise InputError(
                f"the log-probabilities of {sampler} are {gap:.2f} a token from the learner's, and "
                f"at most {MOST_GAP} is allowed. Start it on {sampler.settings.model}, with no "
                "quantisation"
            )


def _gap(learner: Learners, samples: list[Sample]) -> float:
    theirs = np.concatenate([sample.logprobs for sample in samples])
    return float(np.abs(learner.logprobs(samples).cpu().numpy() - theirs).mean())

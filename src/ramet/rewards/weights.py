"""A reward that is a weighted sum of named measurements."""

import math
from collections.abc import Mapping

from ramet.core.errors import InputError, suggest


def overridden(defaults: Mapping[str, float], given: Mapping[str, float]) -> dict[str, float]:
    """Raises `InputError` for a part that does not exist, or a weight that is not a number."""
    for name, weight in given.items():
        if name not in defaults:
            hint = suggest(name, defaults) or f" The parts are {', '.join(defaults)}."
            raise InputError(f"there is no part {name!r} to give a weight to.{hint}")
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise InputError(f"the weight of {name} must be a number, not {weight!r}")
    return {**defaults, **given}


def weigh(weights: Mapping[str, float], parts: Mapping[str, float]) -> float:
    return math.fsum(weight * parts[name] for name, weight in weights.items())

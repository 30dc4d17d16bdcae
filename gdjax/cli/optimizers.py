"""The optimizers that commands and configs can name."""

from functools import partial
from typing import Any

from gdjax.errors import DataError, suggestion

RULES = ("sgd", "adam", "adamw", "nadam", "amsgrad", "adagrad", "rmsprop", "lion", "lbfgs")
# Optax's `sgd` under the names of its variants.
VARIANTS = {"momentum": {"momentum": 0.9}, "nesterov": {"momentum": 0.9, "nesterov": True}}
PLAIN = "plain"  # θ := θ − αJ′(θ), without Optax


def rule(name: str, /, **settings: Any) -> Any:
    """A function from a rate to an Optax transformation, or None for the plain update."""
    known = (PLAIN, *VARIANTS, *RULES)
    if name not in known:
        raise DataError(f"unknown optimizer {name!r}; {suggestion(name, known)}")
    if name == PLAIN:
        if settings:
            raise DataError("settings need the name of an optimizer other than plain")
        return None
    import optax

    make = partial(optax.sgd, **VARIANTS[name]) if name in VARIANTS else getattr(optax, name)
    make = partial(make, **settings) if settings else make
    try:
        make(1.0)
    except (TypeError, ValueError) as error:
        raise DataError(f"the settings of {name}: {error}") from None
    return make

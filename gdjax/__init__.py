"""Linear and polynomial regression by gradient descent on JAX."""

from importlib import import_module
from typing import TYPE_CHECKING

from gdjax.errors import ConvergenceWarning, DataError, DivergenceError, RankWarning

if TYPE_CHECKING:
    from gdjax.core.descent import Descent, descend
    from gdjax.core.losses import huber
    from gdjax.core.objective import cost, gradient
    from gdjax.io.file import File
    from gdjax.model.fit import fit
    from gdjax.model.result import Fit
    from gdjax.model.saved import load
    from gdjax.selection.select import Selection, select
    from gdjax.selection.sweep import Sweep, sweep
    from gdjax.verify.gradient.check import GradientCheck, assert_gradient, check_gradient
    from gdjax.verify.oracles import hand_gradient, normal_equation

__version__ = "0.1.0"

__all__ = [
    "ConvergenceWarning",
    "DataError",
    "Descent",
    "DivergenceError",
    "File",
    "Fit",
    "GradientCheck",
    "RankWarning",
    "Selection",
    "Sweep",
    "assert_gradient",
    "check_gradient",
    "cost",
    "descend",
    "fit",
    "gradient",
    "hand_gradient",
    "huber",
    "load",
    "normal_equation",
    "select",
    "sweep",
]

# Names load on first use, so that `gdjax --help` does not wait for JAX.
_HOMES = {
    "core.objective": ("cost", "gradient"),
    "core.descent": ("Descent", "descend"),
    "core.losses": ("huber",),
    "model.fit": ("fit",),
    "model.result": ("Fit",),
    "selection.select": ("Selection", "select"),
    "selection.sweep": ("Sweep", "sweep"),
    "io.file": ("File",),
    "model.saved": ("load",),
    "verify.gradient.check": ("GradientCheck", "assert_gradient", "check_gradient"),
    "verify.oracles": ("hand_gradient", "normal_equation"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("plot", "sklearn"):
            return import_module(f"gdjax.{name}")
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"gdjax.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'gdjax' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "plot", "sklearn"]

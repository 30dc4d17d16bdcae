"""Linear and polynomial regression by gradient descent on JAX."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    # isort: off
    from gdjax.errors import ConvergenceWarning as ConvergenceWarning, DataError as DataError
    from gdjax.errors import DivergenceError as DivergenceError, RankWarning as RankWarning
    from gdjax.core.descent import Descent as Descent, descend as descend
    from gdjax.core.losses import Loss as Loss, huber as huber
    from gdjax.core.losses import quantile as quantile, tweedie as tweedie
    from gdjax.core.objective import cost as cost, gradient as gradient
    from gdjax.io.file import File as File
    from gdjax.model.fit import fit as fit
    from gdjax.model.inference.kinds import HAC as HAC, Cluster as Cluster
    from gdjax.model.result import Fit as Fit
    from gdjax.model.saved import load as load
    from gdjax.model.solve import Solution as Solution, solve as solve
    from gdjax.selection.select import Selection as Selection, select as select
    from gdjax.selection.sweep import Sweep as Sweep, sweep as sweep
    from gdjax.verify.gradient.report import GradientCheck as GradientCheck
    from gdjax.verify.gradient.check import assert_gradient as assert_gradient
    from gdjax.verify.gradient.check import check_gradient as check_gradient
    from gdjax.verify.oracles import hand_gradient as hand_gradient
    from gdjax.verify.oracles import normal_equation as normal_equation
    # isort: on

__version__ = "0.1.0"

# Names load on first use, so that `gdjax --help` does not wait for JAX.
_HOMES = {
    "errors": ("ConvergenceWarning", "DataError", "DivergenceError", "RankWarning"),
    "core.objective": ("cost", "gradient"),
    "core.descent": ("Descent", "descend"),
    "core.losses": ("Loss", "huber", "quantile", "tweedie"),
    "model.fit": ("fit",),
    "model.inference.kinds": ("HAC", "Cluster"),
    "model.result": ("Fit",),
    "model.solve": ("Solution", "solve"),
    "selection.select": ("Selection", "select"),
    "selection.sweep": ("Sweep", "sweep"),
    "io.file": ("File",),
    "model.saved": ("load",),
    "verify.gradient.check": ("assert_gradient", "check_gradient"),
    "verify.gradient.report": ("GradientCheck",),
    "verify.oracles": ("hand_gradient", "normal_equation"),
}

if not TYPE_CHECKING:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        if name in ("audit", "plot", "sklearn"):
            return import_module(f"gdjax.{name}")
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"gdjax.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'gdjax' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "plot", "sklearn"]

"""The errors and warnings that gdjax raises."""

import difflib
import os
import warnings
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from sys import _getframe
from types import FrameType


class DataError(ValueError):
    """The data or an option cannot be used. The message names the cause and the place."""


class DivergenceError(ArithmeticError):
    """The cost grew without bound or stopped being finite."""


class ConvergenceWarning(UserWarning):
    """A run ended short of the minimiser, or with fewer correct digits than usual."""


class RankWarning(UserWarning):
    """Some columns depend on others, so the data does not identify their coefficients."""


@cache
def claim_jax() -> int:
    """Note that gdjax is starting JAX. Returns the id of the process that did so first."""
    return os.getpid()


def refuse_fork() -> None:
    """Call this before JAX computes. A fork copies none of its threads, so it would hang."""
    if claim_jax() != os.getpid():
        raise RuntimeError(
            "JAX cannot run in a process that was forked after JAX had started: start workers "
            'with multiprocessing.get_context("spawn"), or use threads'
        )


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return 'nearest: …', listing the known names most like a misspelt one."""
    by_lower = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0.5)
    close = close or difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0)
    return "nearest: " + ", ".join(repr(by_lower[match]) for match in close)


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the first caller outside this package."""
    package = Path(__file__).parent
    frame: FrameType | None = _getframe()
    level = 1
    while frame and package in Path(frame.f_code.co_filename).parents:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

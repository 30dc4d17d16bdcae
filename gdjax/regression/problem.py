"""From the user's arguments to passes over rows, and from those to the minimum."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from gdjax.core.losses import squared
from gdjax.errors import DataError
from gdjax.regression.general import general_minimum
from gdjax.regression.minimum import Minimum, squared_minimum
from gdjax.regression.options import COVARIANCES, Options
from gdjax.regression.terms import Terms, choose_terms
from gdjax.rows.block import Rows
from gdjax.rows.devices import named
from gdjax.rows.hosts import together
from gdjax.rows.passes import Passes
from gdjax.rows.source import open_source
from gdjax.rows.table import is_table


@contextmanager
def opened(X: Any, y: Any, options: Options, labels: Any = None) -> Iterator[tuple[Passes, Terms]]:
    """The rows and the model's terms. Inside, hosts work together and NumPy does not warn.

    The rows are grouped by `labels`, or else by any clusters.
    """
    with together(isinstance(options.device, jax.Device)) as gather, np.errstate(all="ignore"):
        devices = None if options.device is None else named(options.device)
        clusters = options.clusters
        if options.cov is None or (isinstance(clusters, str) and not is_table(X)):
            known = ", ".join(map(repr, COVARIANCES))
            raise DataError(f"cov must be {known} or cluster labels, not {options.cov!r}")
        chosen = options.features, options.categorical, options.weights
        groups = clusters if labels is None else labels
        rows = open_source(X, y, *chosen, groups, gather, options.row_loss.domain)
        terms = terms_of(rows, options)
        yield Passes(rows, width_of(rows, terms), devices, gather), terms


def terms_of(rows: Rows, options: Options) -> Terms:
    terms = choose_terms(rows.columns, options.degree)
    if terms.count == 1 and not options.intercept:
        raise DataError("the model has no terms: it needs an intercept or an input")
    return terms


def width_of(rows: Rows, terms: Terms) -> int:
    return max(terms.count, len(terms.degrees)) + len(rows.targets)


def has_target_axis(rows: Rows, y: Any) -> bool:
    """Whether y is a matrix or a list of names, so that results keep an axis of targets."""
    return len(rows.targets) > 1 or np.ndim(y) > 1


def find_minimum(passes: Passes, terms: Terms, options: Options) -> Minimum:
    solver = squared_minimum if options.row_loss is squared else general_minimum
    return solver(passes, terms, options)

"""From the user's arguments to passes over rows, and from those to the minimum."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from gdjax.core.losses import squared
from gdjax.data.block import Source
from gdjax.data.dataset import Dataset
from gdjax.data.devices import named
from gdjax.data.hosts import together
from gdjax.design.terms import Terms, choose_terms
from gdjax.errors import DataError
from gdjax.io.source import open_source
from gdjax.io.table import is_table
from gdjax.model.options import COVARIANCES, Options
from gdjax.solvers.general import general_minimum
from gdjax.solvers.minimum import Minimum, squared_minimum


@contextmanager
def opened(X: Any, y: Any, options: Options, labels: Any = None) -> Iterator[tuple[Dataset, Terms]]:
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
        rows = open_source(
            X, y, *chosen, groups, gather, options.row_loss.domain, options.intercept
        )
        terms = terms_of(rows, options)
        yield Dataset(rows, width_of(rows, terms), devices, gather), terms


def terms_of(rows: Source, options: Options) -> Terms:
    terms = choose_terms(rows.columns, options.degree)
    if terms.count == 1 and not options.intercept:
        raise DataError("the model has no terms: it needs an intercept or an input")
    return terms


def width_of(rows: Source, terms: Terms) -> int:
    return max(terms.count, len(terms.degrees)) + len(rows.targets)


def has_target_axis(rows: Source, y: Any) -> bool:
    """Whether y is a matrix or a list of names, so that results keep an axis of targets."""
    return len(rows.targets) > 1 or np.ndim(y) > 1


def find_minimum(dataset: Dataset, terms: Terms, options: Options) -> Minimum:
    solver = squared_minimum if options.row_loss is squared else general_minimum
    return solver(dataset, terms, options)

"""From the user's arguments to passes over rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from gdjax.data.block import Column, Source
from gdjax.data.dataset import Dataset
from gdjax.data.devices import named
from gdjax.data.hosts import together
from gdjax.data.offsets import moved_to_y
from gdjax.design.terms import Terms, choose_terms
from gdjax.errors import DataError
from gdjax.io.source import open_source
from gdjax.io.table import is_table
from gdjax.model.inference.kinds import explaining, groupings
from gdjax.model.options import Options

NO_OFFSET = "the multinomial loss takes no offset, which would move all classes alike"


@contextmanager
def opened(X: Any, y: Any, options: Options, labels: Any = None) -> Iterator[tuple[Dataset, Terms]]:
    """The rows and the model's terms. Inside, hosts work together and NumPy does not warn.

    The rows are grouped by `labels`, or else by any clusters.
    """
    with together(isinstance(options.device, jax.Device)) as gather, np.errstate(all="ignore"):
        devices = None if options.device is None else named(options.device)
        clusters = groupings(options.cov)
        with explaining(options.cov, is_table(X)):
            roles = options.roles(clusters if labels is None else (labels,))
            source = open_source(X, y, roles, gather)
        source = moved_to_y(source) if options.row_loss.of_residual else source
        terms = terms_of(source.columns, len(source.targets), options)
        outputs = outputs_of(source, options)
        options.start(terms.count, outputs)  # refuses a wrong shape before any pass
        if labels is None and clusters and 1 in (len(source.groups), len(source.second_groups)):
            raise DataError("clustered errors need at least 2 clusters")
        yield Dataset(source, width_of(source, terms), devices, gather), terms


def terms_of(columns: tuple[Column, ...], targets: int, options: Options) -> Terms:
    if targets > 1 and not options.row_loss.quadratic:
        raise DataError(f"the {options.row_loss.name} loss takes one target, not {targets}")
    terms = choose_terms(columns, options.degree)
    if terms.count == 1 and not options.intercept:
        raise DataError("the model has no terms: it needs an intercept or an input")
    return terms


def outputs_of(source: Source, options: Options) -> int:
    """The columns of θ."""
    if options.row_loss.per_class and source.reading.offset:
        raise DataError(NO_OFFSET)
    return len(source.reading.classes if options.row_loss.per_class else source.targets)


def width_of(source: Source, terms: Terms) -> int:
    return max(terms.count, len(terms.degrees)) + len(source.targets)


def has_target_axis(source: Source, y: Any) -> bool:
    """Whether y is a matrix or a list of names, so that results keep an axis of targets."""
    return len(source.targets) > 1 or np.ndim(y) > 1

"""Sparse rows from LIBSVM files, which scikit-learn reads."""

import os
import re
from typing import Any

import numpy as np

from gdjax.data.block import Domain, Reading
from gdjax.data.compact import SciPyMatrix
from gdjax.data.hosts import Gather
from gdjax.errors import DataError
from gdjax.io.file import File
from gdjax.io.formats import reading

_SUFFIX = re.compile(r"(?i)\.(libsvm|svm|svmlight)(\.gz|\.bz2)?$")


def libsvm_paths(source: Any) -> list[str]:
    """The files that a source names, if they are LIBSVM's."""
    named = source.path if isinstance(source, File) else source
    first = named[0] if isinstance(named, list | tuple) and named else named
    if not (isinstance(first, str | os.PathLike) and _SUFFIX.search(os.fspath(first))):
        return []
    return File(named).paths()


def read_libsvm(
    paths: list[str], domain: Domain, gather: Gather, earlier: Reading, width: int | None = None
) -> tuple[SciPyMatrix, Any, Reading]:
    """X, y and how they were read. Given an earlier fit's `width`, later columns are dropped."""
    from scipy import sparse

    try:
        from sklearn.datasets import load_svmlight_file
    except ImportError:
        raise DataError(
            f"{paths[0]}: reading LIBSVM files needs scikit-learn: install it"
        ) from None
    matrices, labels = [], []
    for path in paths:
        with reading(path):
            matrix, label = load_svmlight_file(path, zero_based=True)
        matrices.append(matrix)
        labels.append(label)
    # The format counts columns from 1, but some writers count from 0.
    from_zero = any(gather(any((matrix.indices == 0).any() for matrix in matrices)))
    first = int(not from_zero) if earlier.first_index is None else earlier.first_index
    if from_zero and first:
        raise DataError(f"{paths[0]} has a column 0, but the fit's files counted them from 1")
    end = (
        max(gather(max(matrix.shape[1] for matrix in matrices))) if width is None else width + first
    )
    for matrix in matrices:
        matrix.resize(matrix.shape[0], end)
    y = np.concatenate(labels)
    if domain == (0, 1) and (abs(y) == 1).all():  # two classes are written as −1 and +1
        y = y.clip(0)
    return sparse.vstack(matrices, format="csr")[:, first:], y, Reading(first_index=first)

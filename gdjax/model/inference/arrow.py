"""The covariance of many terms, kept as a sparse part plus one of low rank."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gdjax.arrays import Array, Floats
from gdjax.data.compact import Compact, SciPyMatrix
from gdjax.design.design import Design
from gdjax.design.sparse_shift import shift_matrix
from gdjax.model.inference.covariance import (
    BLIND_SHARE,
    Covariance,
    less_overlap,
    matrix_less_overlap,
)

CHUNK_CELLS = 2**20  # of rows times the axes


class Form(NamedTuple):
    """The matrix TTᵀ + S + UVᵀ + VUᵀ, where V holds the axes of the inverse Hessian."""

    sparse: SciPyMatrix  # T
    partner: Floats | float  # U, or a number if it is that multiple of V
    square: SciPyMatrix | None = None  # S, for a part that is smaller than its factor

    def take(self, rows: Array) -> "Form":
        partner = self.partner if isinstance(self.partner, float) else self.partner[rows]
        square = None if self.square is None else self.square.tocsr()[rows][:, rows]
        return Form(self.sparse.tocsr()[rows], partner, square)

    def _partners(self, rows: SciPyMatrix, along: Floats) -> Floats:
        return along * self.partner if isinstance(self.partner, float) else rows @ self.partner

    def along(self, rows: SciPyMatrix, axes: Floats) -> Floats:
        """The quadratic form at each of some sparse rows, (b,)."""
        height, found = max(1, CHUNK_CELLS // max(1, axes.shape[1])), [np.zeros(0)]
        for chunk in (rows[at : at + height] for at in range(0, rows.shape[0], height)):
            along = chunk @ axes
            crossed = np.einsum("br,br->b", along, self._partners(chunk, along))
            found.append((chunk @ self.sparse).power(2).sum(axis=1) + 2 * crossed)
        return (np.concatenate(found) + self._in_square(rows)).clip(0)

    def _in_square(self, rows: SciPyMatrix) -> Floats | float:
        """S has entries only for levels of one category, and no row has two of those."""
        return 0.0 if self.square is None else rows.power(2) @ self.square.diagonal()

    def between(self, rows: SciPyMatrix, axes: Floats) -> Floats:
        """The same for every pair of the rows, (b, b)."""
        own, along = rows @ self.sparse, rows @ axes
        crossed = along @ self._partners(rows, along).T
        square = own @ own.T if self.square is None else own @ own.T + rows @ self.square @ rows.T
        return np.asarray(square.toarray() + crossed + crossed.T)


def inverse_hessian(inverse: Floats) -> Form:
    """diag(inverse) + VVᵀ."""
    from scipy.sparse import diags_array

    return Form(diags_array(np.sqrt(inverse), format="csr"), 0.5)


@dataclass(frozen=True)
class ArrowCovariance(Covariance):
    """Target j's β has covariance scalesⱼ² times its form. Rows are those of β."""

    design: Design
    inverse: Floats  # (p,): with the axes, it gives the inverse Hessian
    axes: Floats  # V, (p, r)
    scales: Floats  # (k,)
    robust: tuple[Form, ...]  # one for each target; with none, all have the inverse Hessian
    lost: Form | None  # the part of the inverse Hessian that the residuals cannot show
    overlap: tuple[Form, ...] | None = None  # of `robust`: what two ways of clustering count twice

    @cached_property
    def _to_theta(self) -> SciPyMatrix:
        """Each θ in use, as a row over β."""
        design = self.design
        shift = shift_matrix(design)[design.slots][:, design.slots]
        return shift.multiply(design.units).tocsr()[design.first :]

    @property
    def _forms(self) -> tuple[Form, ...]:
        return self.robust or (inverse_hessian(self.inverse),)

    def _deviations(self, rows: SciPyMatrix) -> Floats:
        def of(forms: tuple[Form, ...]) -> Floats:
            return np.stack([np.sqrt(form.along(rows, self.axes)) for form in forms], -1)

        found = less_overlap(of(self._forms), of(self.overlap)) if self.overlap else of(self._forms)
        if self.lost:
            whole = inverse_hessian(self.inverse).along(rows, self.axes)
            found[self.lost.along(rows, self.axes) > BLIND_SHARE**2 * whole] = np.nan
        return np.asarray(found * self.scales)

    @cached_property
    def _stderr(self) -> Floats:
        return np.where(self.identified[:, None], self._deviations(self._to_theta), np.nan)

    def stderr(self) -> Floats:
        return self._stderr.copy()

    def matrix(self) -> Floats:
        def of(forms: tuple[Form, ...]) -> Floats:
            return np.stack([form.between(self._to_theta, self.axes) for form in forms], -1)

        forms = of(self._forms)
        forms = matrix_less_overlap(forms, of(self.overlap)) if self.overlap else forms
        unknown = np.isnan(self._stderr)
        return np.where(unknown[:, None] | unknown[None], np.nan, forms * self.scales**2)

    def of_predictions(self, design: Design, X: Array | Compact, slices: int) -> Floats:
        matrix = design.matrix(X)
        return self._deviations(matrix.as_scipy()[:, matrix.slots])

    def condition_number(self) -> float:
        spine = inverse_hessian(self.inverse).sparse[:, np.flatnonzero(self.inverse)]
        axes = np.hstack([(self._to_theta @ spine).toarray(), self._to_theta @ self.axes])
        return float(np.linalg.cond(axes))

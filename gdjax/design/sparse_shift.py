"""The matrix T of a design with many terms, which is nearly the identity."""

import numpy as np

from gdjax.data.compact import SciPyMatrix
from gdjax.design.design import Design
from gdjax.linalg.double_double import rounded


def shift_matrix(design: Design, inverse: bool = False) -> SciPyMatrix:
    """T or T⁻¹, with τ = Tβ + offset, over the P columns of a `DesignMatrix`."""
    from scipy import sparse

    dense = design if design.dense_columns is None else design.dense_part
    inputs, terms = dense.inputs, dense.terms
    if terms.degree > 1 and inputs.centre[np.greater(terms.degrees, 1)].any():
        whole = rounded(dense.reshift if inverse else dense.unshift)
        corner = sparse.coo_array(whole - np.eye(len(whole)))
    else:  # only the intercept changes
        centre = (inputs.centre / inputs.scale)[terms.linear]
        corner = sparse.coo_array(np.append(0, centre if inverse else -centre)[None])
    width = terms.count + len(design.terms.degrees) - len(terms.degrees)
    corner.resize(width, width)
    return sparse.eye_array(width, format="csr") + corner

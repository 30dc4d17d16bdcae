"""Plots. Each draws on `ax`, or on a new figure, and returns the Matplotlib axes."""

from gdjax.plot.along import along
from gdjax.plot.calibration import calibration
from gdjax.plot.canvas import save
from gdjax.plot.data import fit, residuals
from gdjax.plot.paths import path
from gdjax.plot.runs import costs, degrees, landscape, widths
from gdjax.plot.shapes import bowl, contour, parabola
from gdjax.plot.sweeps import rates, validation

__all__ = [
    "along",
    "bowl",
    "calibration",
    "contour",
    "costs",
    "degrees",
    "fit",
    "landscape",
    "parabola",
    "path",
    "rates",
    "residuals",
    "save",
    "validation",
    "widths",
]

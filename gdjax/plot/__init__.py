"""Plots. Each draws on `ax`, or on a new figure, and returns the Matplotlib axes."""

from gdjax.plot.canvas import save
from gdjax.plot.data import fit, residuals
from gdjax.plot.runs import costs, degrees, landscape, rates
from gdjax.plot.shapes import bowl, contour, parabola

__all__ = [
    "bowl",
    "contour",
    "costs",
    "degrees",
    "fit",
    "landscape",
    "parabola",
    "rates",
    "residuals",
    "save",
]

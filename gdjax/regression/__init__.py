"""Regression: the basis, the compressed table, the solvers and their results."""

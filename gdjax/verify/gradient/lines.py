"""Entries of a Jacobian, each as one output of f along one line through x."""

from dataclasses import dataclass, replace

import numpy as np

from gdjax.arrays import Bools, Floats, Ints, matmul


@dataclass(frozen=True)
class Lines:
    """Line i runs along the axis `positions[i]`, and follows the output `outputs[i]`.

    With `directions`, a position is one of its rows instead. With `weights`, so is an output: the
    sum of all outputs, weighted by that row.
    """

    x: Floats
    positions: Ints
    outputs: Ints
    directions: Floats | None = None
    weights: Floats | None = None

    @staticmethod
    def grid(x: Floats, positions: Ints, outputs: int, weights: Floats | None) -> "Lines":
        """Each of so many outputs along each of these axes."""
        every = np.tile(np.arange(outputs), len(positions))
        return Lines(x, positions.repeat(outputs), every, weights=weights)

    @property
    def sizes(self) -> Floats:
        """How far x lies along each line, in the line's own units."""
        return np.abs(self.x[self.positions]) if self.directions is None else np.ones(len(self))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, chosen: Bools | Ints | list[int]) -> "Lines":
        return replace(self, positions=self.positions[chosen], outputs=self.outputs[chosen])

    def points(self, lines: Ints | list[int], steps: Floats) -> Floats:
        if self.directions is not None:
            points: Floats = self.directions[self.positions[lines]]
            points *= steps[:, None]
            points += self.x[None]
        else:
            points = self.x[None].repeat(len(steps), axis=0)
            points[np.arange(len(steps)), self.positions[lines]] += steps
        return points

    def moved(self, lines: Ints, steps: Floats) -> Floats:
        """x after a step along each of these lines: the shortest, where outputs share one."""
        order = np.argsort(np.abs(steps))
        chosen, first = np.unique(self.positions[lines][order], return_index=True)
        if self.directions is None:
            return self.x + np.bincount(chosen, steps[order][first], len(self.x))
        return self.x + matmul(steps[order][first], self.directions[chosen])

    def project(self, gradient: Floats) -> Floats:
        return (gradient if self.directions is None else self.directions @ gradient)[self.positions]


def rows_of(matrix: Floats | None, rows: Ints, length: int) -> Floats:
    """These rows of the matrix, or of the identity if there is none."""
    if matrix is not None:
        return matrix[rows]
    units = np.zeros((len(rows), length))
    units[np.arange(len(rows)), rows] = 1
    return units


def random_weights(rows: int, length: int, seed: int = 0) -> Floats:
    """Seeded random numbers of either sign, between 1/2 and 1 in size."""
    draws = np.random.default_rng(seed).uniform(-0.5, 0.5, (rows, length))
    weights: Floats = draws + np.copysign(0.5, draws)
    return weights


def typical_size(rows: Ints, columns: Ints, sizes: Floats) -> Floats:
    """How large each entry of a matrix would be, to judge by the largest in its row and column.

    It is their product over the largest of all, which changes with the units as the entry does.
    """
    in_row, in_column = largest_by(rows, sizes), largest_by(columns, sizes)
    typical: Floats = in_row / (in_row.max() or 1) * in_column
    return typical


def largest_by(groups: Ints, values: Floats) -> Floats:
    """For each entry, the largest of the values in its group, and at least 0."""
    largest = np.zeros(groups.max() + 1)
    np.fmax.at(largest, groups, values)
    return largest[groups]

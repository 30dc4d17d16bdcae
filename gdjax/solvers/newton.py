"""Descent for any loss: each step is whitened by the curvature, and must lower the cost."""

import math
from typing import NamedTuple

import numpy as np

from gdjax.arrays import EPS
from gdjax.arrays import Loose as Array
from gdjax.linalg.double_double import rounded
from gdjax.linalg.factors import inverse
from gdjax.solvers.evaluate import Measure, Surface
from gdjax.solvers.penalty import Penalty, minimise
from gdjax.solvers.steps import Point

STEP_LIMIT = 500


class Curvature(NamedTuple):
    upper: Array  # U, with UᵀU a positive stand-in for the Hessian
    condition: float  # of the Hessian with its diagonal scaled; infinite if it is not positive

    @staticmethod
    def of(hessian: Array, floor: float) -> "Curvature":
        try:
            upper = np.linalg.cholesky(hessian, upper=True)
            condition = float(np.square(inverse(upper / np.sqrt(hessian.diagonal()))).sum())
            if condition < 1e14:
                return Curvature(upper, condition)
        except np.linalg.LinAlgError:
            pass
        values, vectors = np.linalg.eigh(hessian)
        values = np.maximum(abs(values), 1e-12 * abs(values).max() or floor)
        return Curvature(np.linalg.qr(np.sqrt(values)[:, None] * vectors.T, mode="r"), math.inf)

    def damped(self, damping: float) -> Array:
        square = self.upper.T @ self.upper
        return Curvature.of(square + damping * np.eye(len(square)), damping).upper


def _secant(hessian: Array, move: Array, turn: Array) -> Array:
    """The BFGS update: a Hessian that agrees with how the gradient turned over a move."""
    expected = hessian @ move
    seen, foreseen = np.vdot(turn, move), np.vdot(expected, move)
    if not (seen > 0 and foreseen > 0):
        return hessian
    return hessian + turn @ turn.T / seen - expected @ expected.T / foreseen


class Outcome(NamedTuple):
    course: list[Point]
    costs: list[float]
    measure: Measure  # at the last point measured
    curvature: Curvature
    error: float  # relative; infinite if the end is not known to be a minimum
    endless: Array | None = None  # a β along which the cost falls for ever


class Walk(NamedTuple):
    surface: Surface
    penalty: Penalty
    unit: float  # a typical size of a prediction
    tol: float  # the length of the last step, relative
    thrifty: bool  # whether to reuse a Hessian for as long as it serves

    def cost(self, point: Point, measure: Measure) -> float:
        return measure.loss + self.penalty.cost(self.surface.design, point.tau)

    def step(self, point: Point, gradient: Array, upper: Array) -> tuple[Point, float, bool]:
        """The minimum of the quadratic model, its distance, and whether it was surely found."""
        residual = -inverse(upper).T @ gradient
        design, frame = self.surface.design, self.surface.frame
        steps, certain = minimise(design, frame, self.penalty, upper, residual, point)
        return steps[-1], float(np.linalg.norm(steps[-1].z - point.z)), certain

    def relative(self, length: float, point: Point) -> float:
        """A length against θ's, where a large intercept counts only for its rounding."""
        whole, slopes = float(np.linalg.norm(point.z)), float(np.linalg.norm(point.z[1:]))
        scale = max(slopes, min(whole, self.unit), min(self.unit, 1) / 1000)
        return max(length - 8 * EPS * whole, 0) / scale

    def within(self, radius: float, point: Point, gradient: Array, curvature: Curvature) -> Point:
        """The model's minimum at about this distance, by adding to the curvature."""
        damping = float(np.linalg.norm(gradient)) / radius or 1.0
        too_little, too_much = 0.0, math.inf
        for _ in range(40):
            trial, length, _ = self.step(point, gradient, curvature.damped(damping))
            if radius / 2 <= length <= radius:
                break
            if length > radius:
                too_little, damping = damping, damping * max(4, length / radius)
            else:
                too_much, damping = damping, damping * max(1e-6, length / radius) / 4
            if too_little and too_much < math.inf:
                damping = math.sqrt(too_little * too_much)
        return trial

    def forecast(self, point: Point, trial: Point, gradient: Array, hessian: Array) -> float:
        """The change in cost that the quadratic model expects."""
        move = trial.z - point.z
        smooth = np.vdot(gradient + hessian @ move / 2, move)
        return float(smooth) + self.penalty.change(point.tau, trial.tau)

    def change(self, point: Point, trial: Point, before: Measure, after: Measure) -> float:
        """Of the cost. Near the minimum it is lost in rounding, but the gradients still show it."""
        if not after.finite:
            return math.inf
        change = self.cost(trial, after) - self.cost(point, before)
        if abs(change) > 1e-10 * abs(self.cost(point, before)):
            return change
        slope = (before.gradient + after.gradient) / 2
        return float(np.vdot(slope, trial.z - point.z)) + self.penalty.change(point.tau, trial.tau)

    def descend(self, point: Point, measure: Measure, hessian: Array) -> Outcome:
        """From a measured point. `hessian` serves until `measure` has one of its own."""
        course, costs = [point], [self.cost(point, measure)]
        radius, last = 4 * max(float(np.linalg.norm(point.z)), self.unit), math.inf
        for number in range(STEP_LIMIT):
            fresh, gradient = measure.hessian is not None, measure.gradient
            hessian = hessian if measure.hessian is None else measure.hessian
            curvature = Curvature.of(hessian, 1e-12 * float(np.linalg.norm(gradient)) / radius or 1)
            trial, length, certain = self.step(point, gradient, curvature.upper)
            trusted = fresh and certain and (curvature.condition < 1e13 or bool(self.penalty))
            error = self.relative(length, point) if trusted else math.inf
            if error <= self.tol:
                cost = costs[-1] + self.forecast(point, trial, gradient, hessian)
                return Outcome([*course, trial], [*costs, cost], measure, curvature, error**2)
            rate, last = length / last if number else 0.1, length
            slow = rate > 1 / 3 or length > radius
            if slow and number >= 6 and number % 3 == 0:
                endless = self.endless(point, trial)
                if endless is not None:
                    return Outcome(course, costs, measure, curvature, math.inf, endless)
            if length > radius:
                trial = self.within(radius, point, gradient, curvature)
                length = float(np.linalg.norm(trial.z - point.z))

            # A step with a fresh Hessian squares the error, and others shrink it at the last rate.
            share = self.relative(length, point)
            closing = share * (min(rate, share) if fresh else rate) <= self.tol / 2
            after = self.surface.measure(trial.beta, not self.thrifty or slow or closing)
            change = self.change(point, trial, measure, after)
            if change < 0:
                as_forecast = change < self.forecast(point, trial, gradient, hessian) / 4
                radius = max(radius, 2 * length) if as_forecast else length
                hessian = _secant(hessian, trial.z - point.z, after.gradient - gradient)
                point, measure = trial, after
                course.append(point)
                costs.append(self.cost(point, measure))
            elif not fresh:
                measure = self.surface.measure(point.beta, True)
            elif error < 1e-8 or self.relative(radius := length / 3, point) < 1e-13:
                break  # only rounding, or a kink, is left
            if not measure.finite:
                break
        return Outcome(course, costs, measure, curvature, error)

    def endless(self, point: Point, trial: Point) -> Array | None:
        """Test θ itself and the step. A penalty leaves only the intercept free to run away."""
        if not self.surface.loss.likelihood:
            return None
        directions = np.hstack([rounded(point.beta), rounded(trial.beta + -point.beta)])
        directions[1:] *= not self.penalty
        found = directions[:, self.surface.endless(directions)]
        return found[:, :1] if found.size else None

"""Judging a value against an oracle, and showing the verdicts."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from gdjax.arrays import Floats
from gdjax.display import Report, Section

Verdict = Literal["wrong", "inconclusive", "ok"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)  # worst first
COARSEST = 1e-3  # an oracle whose relative error is larger confirms nothing


class Check(NamedTuple):
    """One comparison. Digits are those of its worst entry, and NaN if nothing was compared."""

    name: str
    oracle: str
    verdict: Verdict
    digits: float = math.nan  # in which the two sides agree
    oracle_digits: float = math.nan  # that the oracle is sure of
    note: str = ""


class Reference(NamedTuple):
    """What an oracle found. The arrays broadcast against each other."""

    source: str
    value: Floats | float
    error: Floats | float  # a bound
    size: Floats | float = 0.0  # takes the place of a value that cannot be told from 0

    def judge(
        self, name: str, value: Floats | float, slack: Floats | float = 0.0, places: ArrayLike = ()
    ) -> Check:
        """`slack` is the error that the value is allowed. `places` names each entry."""
        gap, error, truth = np.broadcast_arrays(np.abs(value - self.value), self.error, self.value)
        size = np.where(abs(truth) * COARSEST > error, abs(truth), abs(truth).clip(self.size))
        if not np.isfinite(truth + error).all():
            note = f"the {self.source} has no certain digit in float64 on this data"
            return Check(name, self.source, "inconclusive", math.nan, 0.0, note)
        digits, known = _digits(gap, size), _digits(error, size)
        check = Check(name, self.source, "ok", float(digits.min()), float(known.min()))
        if (beyond := ~(gap <= error + slack)).any():
            worst = np.where(beyond, digits, np.inf).argmin()
            note = f"the worst is {np.ravel(places)[worst]}" if np.size(places) else ""
            return check._replace(verdict="wrong", note=note)
        if (error > COARSEST * size).any():
            note = f"the {self.source} is too inexact in float64 to judge this data"
            return check._replace(verdict="inconclusive", note=note)
        return check


def _digits(error: Floats, size: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.where(error == 0, 16, np.nan_to_num(np.log10(size / error)).clip(0, 16))


class Judged:
    """A result that is true only if its verdict is "ok", and that prints as a table."""

    verdict: Verdict

    @property
    def ok(self) -> bool:
        return self.verdict == "ok"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._report().rstrip()

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()

    def _report(self) -> Report:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Audit(Judged):
    """What `Fit.verify` or `self_test` found."""

    subject: str
    checks: tuple[Check, ...]
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:  # type: ignore[override]
        return min((check.verdict for check in self.checks), key=VERDICTS.index)

    def __getitem__(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]

    def _report(self) -> Report:
        def shown(digits: float) -> str:
            return "" if math.isnan(digits) else f"{digits:.1f}"

        header = ("check", "against", "digits", "oracle's digits", "verdict")
        rows = [
            (each.name, each.oracle, shown(each.digits), shown(each.oracle_digits), each.verdict)
            for each in self.checks
        ]
        notes = [f"{each.name}: {each.note}" for each in self.checks if each.note]
        title = f"{self.verdict}: {self.subject}"
        return Report([Section(title, header, rows, [*notes, *self.notes])])

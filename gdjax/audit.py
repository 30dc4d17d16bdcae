"""Checks of a real fit, and of the devices, against oracles with their own error bounds."""

from gdjax.verify.audit import Audit, Check
from gdjax.verify.devices import self_test
from gdjax.verify.fit.checks import verify_fit

__all__ = ["Audit", "Check", "self_test", "verify_fit"]

"""Checks of a real fit, and of the devices, against oracles with their own error bounds."""

from gdjax.audit.devices import self_test
from gdjax.audit.fits import verify_fit
from gdjax.audit.report import Audit, Check

__all__ = ["Audit", "Check", "self_test", "verify_fit"]

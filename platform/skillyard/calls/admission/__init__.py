"""Admission: `gate.py` is the path that every call takes, and the rest are its steps."""

from skillyard.calls.admission.case import Parent
from skillyard.calls.admission.gate import Admission

__all__ = ["Admission", "Parent"]

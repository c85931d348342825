"""The Common Expression Language (https://cel.dev) over JSON values, for approval conditions and workflows.

It is written here because no Python library is good enough. `common-expression-language` and `cel-python` give
wrong values. `cel-expr-python` cuts text at a NUL, stops after 10,000 iterations, and needs memory that grows
as the square of a list's length (900 MB to filter 7,500 rows).
"""

from skillyard.manifest.cel.functions import FUNCTIONS
from skillyard.manifest.cel.interpreter import OverBudget, evaluate, to_json
from skillyard.manifest.cel.syntax import STRING, Expr, parse
from skillyard.manifest.cel.values import TYPES, CelError

__all__ = ["FUNCTIONS", "STRING", "TYPES", "CelError", "Expr", "OverBudget", "evaluate", "parse", "to_json"]

"""Some tests have a short form, which `make test` runs, and a long one, which `make test-long` runs.

Both make the same assertions. The long form has more examples, more calls or larger values, and the `slow` tests.
"""

import os

import pytest

IS_LONG = os.environ.get("LONG_TESTS") == "1"
slow = pytest.mark.skipif(not IS_LONG, reason="is slow; `make test-long` runs it")


def by_form(*, short, long):
    return long if IS_LONG else short

from contextlib import ExitStack

import pytest

from support.console import Tabs, Visitor, chromium


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, so it must end before other modules' tests."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def tabs(browser, cluster):
    with Tabs(browser, cluster) as tabs:
        yield tabs
    assert tabs.faults == []


@pytest.fixture
def visit(cluster):
    """`visit(api_key)` is signed in; `visit()` is not."""
    with ExitStack() as visitors:

        def start(api_key=None):
            visitor = visitors.enter_context(Visitor(cluster.url))
            return visitor.sign_in(api_key) if api_key else visitor

        yield start

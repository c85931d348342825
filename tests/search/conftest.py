import pytest

from support.search import Endpoint


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def endpoint():
    with Endpoint() as endpoint:
        yield endpoint

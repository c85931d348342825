import pytest

from skillyard.store.database import Database
from support.registry import Registry


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def database(database_url, anyio_backend):
    async with Database(database_url) as database:
        yield database


@pytest.fixture
def registry(database):
    return Registry(database)

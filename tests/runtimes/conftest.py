import pytest

from support.existing_tools import Tools


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    with Tools(tmp_path_factory.mktemp("tools")) as tools:
        yield tools

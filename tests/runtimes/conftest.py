import pytest

from support.existing_tools import Tools


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """Not for the session: its watchdog would inspect the MCP servers left running until the last test."""
    with Tools(tmp_path_factory.mktemp("tools")) as tools:
        yield tools

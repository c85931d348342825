"""Tools that the orchestrator answers itself. Adding one is a file here and a line below."""

from skillyard.protocols.tools.builtins import call_tool, get_call, read_result, search_tools
from skillyard.protocols.tools.records import Builtin, Tool

BUILTINS: dict[str, Builtin] = {
    builtin.tool.name: builtin
    for builtin in (
        get_call.BUILTIN,
        read_result.BUILTIN,
        search_tools.BUILTIN,
        call_tool.BUILTIN,
    )
}
# These stand in for the cold skills in a list that never changes.
SEARCH_BUILTINS = (search_tools.BUILTIN.tool, call_tool.BUILTIN.tool)


def offered_builtins() -> list[Tool]:
    """Those that belong in every list of tools, since any answer may send the model to them."""
    return [builtin.tool for builtin in BUILTINS.values() if builtin.always_offered]

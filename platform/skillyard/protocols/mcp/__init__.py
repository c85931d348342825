"""The MCP server. Only `endpoint` is imported at start-up."""

"""The MCP server at /mcp. Only `endpoint` is imported at start-up; the rest loads with the SDK, on first use."""

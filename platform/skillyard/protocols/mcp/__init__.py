"""The MCP server. It is imported when its first client comes."""

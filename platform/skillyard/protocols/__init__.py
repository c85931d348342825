"""The HTTP API and the MCP server. They translate between a protocol and `calls`, and decide nothing."""

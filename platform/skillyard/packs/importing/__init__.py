"""Writes manifests for the tools of an MCP server."""

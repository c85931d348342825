"""The web console: pages rendered on the server, over the same functions as the HTTP API."""

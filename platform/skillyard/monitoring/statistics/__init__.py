"""How calls have gone: rolled up as they end, and read by people, alerts and Prometheus."""

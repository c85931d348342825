"""Alerts, SLAs, Prometheus metrics, `skillyard stats` and `skillyard doctor`."""

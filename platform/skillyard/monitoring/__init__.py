"""Statistics, alerts and `doctor`."""

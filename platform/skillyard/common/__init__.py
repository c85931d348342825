"""What all server parts use: settings, logs, traces, and bounded work on large values."""

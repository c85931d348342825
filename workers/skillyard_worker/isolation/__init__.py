"""Everything below the supervisor: the pool, the watchdog, templates, runners and their sandbox."""

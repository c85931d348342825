"""Skills whose steps are YAML: their language, their checks, and drafts on their way to being published."""

"""Skills as a model's tools, whatever the provider or protocol: listing them, running them, wording results."""

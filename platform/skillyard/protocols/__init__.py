"""Ways in. They only translate."""

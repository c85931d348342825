"""Which skills are published, and which of their versions a call gets."""

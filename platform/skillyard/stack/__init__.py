"""The local stack that `skillyard up` runs."""

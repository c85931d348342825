"""Skills as a model sees them, in no provider's or protocol's shape: what to offer, how to run it, what to say."""

import time

from skillyard import skill


@skill(version="1.0.0", effects="none")
def nap(seconds: float) -> None:
    """Wait, as a call to a slow service does."""
    time.sleep(seconds)


@skill(version="1.0.0", approval=True)
def ask(n: int) -> int:
    """Give the number back, once a person agrees."""
    return n

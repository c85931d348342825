"""The skills that the tests of the client and of its commands call."""

from functools import cache

from support.skills import write_skill

ECHO = "def run(ctx, /, **arguments): return arguments"
REFUSES = """
from skillyard import SkillError

def run(ctx, message="Say which city."):
    raise SkillError(message)
"""
IN_DOUBT = """
def run(ctx, text):
    print(text)
    raise TimeoutError("no reply from the bank")
"""


@cache
def publish_client_skills(cluster):
    folder = cluster.directory / "client-skills"
    write_skill(folder, "client_echo", ECHO)
    write_skill(folder, "client_guarded", ECHO, approval=True)
    write_skill(folder, "client_refuses", REFUSES)
    write_skill(folder, "client_in_doubt", IN_DOUBT, effects="once")
    write_skill(
        folder, "client_sleeps", "import time\ndef run(ctx, seconds): time.sleep(seconds); return 'rested'"
    )
    write_skill(
        folder,
        "client_parent",
        "def run(ctx, child, **arguments): return ctx.call(child, **arguments)",
        uses=["client_echo", "client_guarded", "client_refuses"],
    )
    cluster.publish(folder)

"""Gives the tour a stack of its own, with the example packs on it."""

import base64
import os
import shlex
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from skillyard.cli.console import sign_in_link
from skillyard.cli.demo.meeting import Meeting
from skillyard.cli.demo.screen import Screen
from skillyard.cli.demo.tour import Tour
from skillyard.client import Client
from skillyard.common.settings import Settings, load_settings
from skillyard.common.shipped import shipped
from skillyard.packs import load_builds
from skillyard.stack.local import LocalStack
from skillyard_worker.isolation.preflight import can_confine, require_sandbox

PACKS = ("meetings", "mishaps")


def run_demo(meeting: Meeting, *, home: Path | None, keep: bool) -> None:
    screen = Screen()
    with ExitStack() as held:
        if home or keep:
            home = load_settings(home=home).home
        _forget_other_stacks()
        # A stack that is thrown away runs only the demo's skills. One that is kept may run anyone's.
        settings = load_settings(
            home=home or held.enter_context(TemporaryDirectory(prefix="skillyard-demo-")),
            sandbox=None if home or can_confine() else False,
        )
        require_sandbox(settings)
        screen.heading("Skillyard", numbered=False)
        if not settings.sandbox:
            reason = "SKILLYARD_SANDBOX is off" if can_confine() else "This machine has no Landlock"
            screen.say(f"{reason}, so the demo's skills run unconfined.", "yellow")
        screen.say("Starting Postgres, Valkey, an orchestrator, a worker and Flower…")
        began = time.monotonic()
        stack = held.enter_context(LocalStack(settings))
        client = held.enter_context(Client(stack.addresses["url"], stack.addresses["api_key"]))
        published = _publish(client, settings)
        screen.say(f"Ready in {time.monotonic() - began:.1f} s, with {published} skills published.")
        request_id = Tour(screen, client, stack.addresses["database_url"], meeting).run()
        if keep:
            _invite(screen, stack, settings.home, request_id)
            stack.wait()
    if not keep:
        screen.heading("Next", numbered=False)
        screen.command("skillyard demo --transcript FILE", "the same on a meeting of your own")
        screen.command("skillyard demo --keep", "leave the stack running, to look around")
        screen.command("skillyard new NAME", "write a skill")


def _forget_other_stacks() -> None:
    """The shell may name a real database or webhook. The demo crashes things and approves its own message."""
    for name in [name for name in os.environ if name.upper().startswith("SKILLYARD_")]:
        if name.upper() != "SKILLYARD_SANDBOX":
            del os.environ[name]


def _publish(client: Client, settings: Settings) -> int:
    uploads = [
        {
            "manifest": build.manifest.model_dump(mode="json"),
            "bundle": base64.b64encode(build.bundle).decode(),
        }
        for pack in PACKS
        for build in load_builds(shipped("skills") / pack, settings)
    ]
    return len(client.send("POST", "/v1/skills", json={"skills": uploads})["skills"])


def _invite(screen: Screen, stack: LocalStack, home: Path, request_id: str) -> None:
    option = "" if home == Settings.model_fields["home"].default else f" --home {shlex.quote(str(home))}"
    screen.heading(f"The stack is running at {stack.addresses['url']}. Ctrl-C stops it.", numbered=False)
    screen.command(
        sign_in_link(stack.addresses["url"], stack.addresses["api_key"]), "the console; works once"
    )
    screen.command(f"skillyard console{option}", "a new link")
    screen.command(f"skillyard tree {request_id}{option}", "the meeting's calls")
    screen.command(f"skillyard env{option}", "its key, its database and Flower")

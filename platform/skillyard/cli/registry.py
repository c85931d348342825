"""Commands that publish skills, show them, and move traffic between their versions."""

import base64
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from skillyard.cli import skill_drawings
from skillyard.cli.advice import Strict, doubts
from skillyard.cli.options import AsJson, Home, print_json
from skillyard.cli.server import send_patiently
from skillyard.cli.terminal import one_line
from skillyard.cli.workflows import published_skills
from skillyard.errors import Invalid, TooLarge

app = typer.Typer()
skills = typer.Typer(help="See the published skills, and choose which versions run.", no_args_is_help=True)
app.add_typer(skills, name="skills")

Name = Annotated[str, typer.Argument(help="The skill.")]
SessionId = Annotated[str | None, typer.Option("--session", metavar="ID", help="As this session sees it.")]


class GraphFormat(StrEnum):
    TEXT = "text"
    MERMAID = "mermaid"


_STANDINGS = {
    "live": "live",
    "candidate": "in rollout; change its share with `skillyard skills rollout {name} {version} --percent P`",
    **{
        standing: f"{words}; make it live with `skillyard skills rollout {{name}} {{version}} --percent 100`"
        for standing, words in (
            ("standby", "not live"),
            ("rolled_back", "rolled back"),
            ("retired", "retired"),
        )
    },
}


@app.command()
def publish(
    path: Annotated[Path, typer.Argument(help="A skill's folder or file, or a folder of skills.")],
    percent: Annotated[
        int | None,
        typer.Option(min=0, max=100, help="Give the new versions only this share of new sessions."),
    ] = None,
    strict: Strict = False,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Publish a skill or a folder of them, all or nothing."""
    from skillyard.common.settings import load_settings
    from skillyard.packs import lint, loading
    from skillyard.packs.problems import Problems

    settings = load_settings(home=home)
    loaded, problems = loading.load(path, settings)
    if problems := problems or (doubts(loaded) if strict else []):
        raise Problems(problems)
    builds = [skill.build for skill in loaded]
    # A server that hangs up in mid-upload could not say why.
    if (size := sum(len(build.bundle) for build in builds) * 4 // 3) > settings.max_publish_bytes:
        raise TooLarge(
            f"These skills are {size:,} bytes to send; the limit is {settings.max_publish_bytes:,}. Publish "
            "them in parts, or raise SKILLYARD_MAX_PUBLISH_BYTES here and on the server."
        )
    uploads = [
        {
            "manifest": build.manifest.model_dump(mode="json"),
            "bundle": base64.b64encode(build.bundle).decode(),
            "lock": build.lock,
        }
        for build in builds
    ]
    try:
        done = send_patiently(home, "POST", "/v1/skills", json={"skills": uploads, "percent": percent})
    except Invalid:
        # The server gets no YAML, so only here can a workflow's problems be given their lines.
        if located := list(lint.workflow_problems(loaded, lambda: published_skills(home))):
            raise Problems(located) from None
        raise
    if as_json:
        print_json(done)
        return
    for one in done["skills"]:
        verb = "published" if one["changed"] else "unchanged"
        print(
            one_line(f"{verb}  {one['name']} {one['version']}  ({_STANDINGS[one['standing']].format(**one)})")
        )


@skills.command("list")
def list_skills(
    retired: Annotated[bool, typer.Option("--retired", help="Show retired skills too.")] = False,
    session: SessionId = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """List the skills that this key may call or, for a publisher, all of them."""
    listed = send_patiently(home, "GET", "/v1/skills", params={"session_id": session, "retired": retired})
    if as_json:
        print_json(listed)
    elif listed["skills"]:
        skill_drawings.print_skills(listed["skills"])
    else:
        print("This key sees no skills. Add some with `skillyard publish PATH`.", file=sys.stderr)


@skills.command()
def show(name: Name, session: SessionId = None, as_json: AsJson = False, home: Home = None) -> None:
    """Show a skill, and its versions."""
    skill = send_patiently(home, "GET", _path(name), params={"session_id": session})
    (print_json if as_json else skill_drawings.print_skill)(skill)


@skills.command()
def graph(
    name: Annotated[str | None, typer.Argument(help="Only this skill and what it can reach.")] = None,
    format: Annotated[GraphFormat, typer.Option(help="A tree, or a Mermaid flowchart.")] = GraphFormat.TEXT,
    session: SessionId = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Draw which skills use which."""
    found = send_patiently(home, "GET", "/v1/graph", params={"skill": name, "session_id": session})
    if as_json:
        print_json(found)
        return
    lines = skill_drawings.mermaid_lines if format is GraphFormat.MERMAID else skill_drawings.graph_lines
    for line in lines(found["skills"]):
        print(line)


@skills.command()
def enable(name: Name, as_json: AsJson = False, home: Home = None) -> None:
    """Let a disabled skill run again."""
    _change(home, name, "enable", as_json)


@skills.command()
def disable(name: Name, as_json: AsJson = False, home: Home = None) -> None:
    """Stop every version at once: in open sessions, in the queue and awaiting approval."""
    _change(home, name, "disable", as_json)


@skills.command()
def retire(name: Name, as_json: AsJson = False, home: Home = None) -> None:
    """Remove a skill for new sessions. Open ones keep it."""
    _change(home, name, "retire", as_json)


@skills.command()
def rollout(
    name: Name,
    version: Annotated[str, typer.Argument(help="A published version.")],
    percent: Annotated[
        int, typer.Option(min=0, max=100, help="Its share of new sessions; 100 makes it live.")
    ],
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Give a version a share of new sessions. Each session keeps the version that it got."""
    _change(home, name, "rollout", as_json, {"version": version, "percent": percent})


@skills.command()
def rollback(name: Name, as_json: AsJson = False, home: Home = None) -> None:
    """End a rollout, or return new sessions to the version that was live before."""
    _change(home, name, "rollback", as_json)


def _change(home: Path | None, name: str, action: str, as_json: bool, body: Any = None) -> None:
    state = send_patiently(home, "POST", f"{_path(name)}/{action}", json=body)
    if as_json:
        print_json(state)
        return
    if state["disabled"]:
        now = f"{name} is disabled in every session, until `skillyard skills enable {name}`."
    elif state["release"]["live"] is None:
        now = f"{name} is retired: only sessions that are already open can call it."
    else:
        now = f"New sessions get {name} {skill_drawings.traffic(state['release'])}."
    print(one_line(now if state["changed"] else f"Nothing changed. {now}"))


def _path(name: str) -> str:
    if not name.strip(".") or "/" in name:
        raise Invalid(f"{name!r} is not a skill's name. See `skillyard skills list`.")
    return f"/v1/skills/{quote(name, safe='', errors='replace')}"

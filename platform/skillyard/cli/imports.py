"""Commands that turn existing tools into skills. They need no running stack."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from skillyard.cli.common import AsJson, Home, print_json
from skillyard.cli.terminal import brief, one_line
from skillyard.common.settings import load_settings

if TYPE_CHECKING:
    from skillyard.packs.importing.manifests import Imported

app = typer.Typer()
imports = typer.Typer(help="Write manifests for tools that you already have.", no_args_is_help=True)
app.add_typer(imports, name="import")

Texts = list[str] | None
Paths = list[Path] | None
_OUT = Path("imported")


class Effects(StrEnum):
    ONCE = "once"
    IDEMPOTENT = "idempotent"
    NONE = "none"
    HINTED = "hinted"


@imports.command()
def mcp(
    command: Annotated[Texts, typer.Argument(metavar="[-- COMMAND...]", help="A stdio server.")] = None,
    url: Annotated[str | None, typer.Option(help="A Streamable HTTP server.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where each tool gets a folder.")] = _OUT,
    tool: Annotated[Texts, typer.Option(metavar="NAME", help="Only this tool. Repeatable.")] = None,
    prefix: Annotated[str, typer.Option(help="Put before each skill's name.")] = "",
    secret: Annotated[
        Texts, typer.Option(metavar="NAME", help="A variable set from the secret NAME.")
    ] = None,
    env: Annotated[Texts, typer.Option(metavar="NAME=VALUE", help="A variable for the server.")] = None,
    header: Annotated[Texts, typer.Option(metavar="'NAME: VALUE'", help="May hold ${secrets.NAME}.")] = None,
    read: Annotated[Paths, typer.Option(metavar="PATH", help="The server may only read this.")] = None,
    write: Annotated[Paths, typer.Option(metavar="PATH", help="The server may write this.")] = None,
    effects: Annotated[
        Effects, typer.Option(help="`hinted` trusts the server's annotations.")
    ] = Effects.ONCE,
    version: Annotated[str, typer.Option(help="The skills' version.")] = "1.0.0",
    only_list: Annotated[bool, typer.Option("--list", help="Show the tools, and write nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace manifests that differ.")] = False,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Write a manifest for each tool of an MCP server."""
    from skillyard.manifest import semver
    from skillyard.packs.importing import listing, manifests, servers

    settings = load_settings(home=home)
    semver.parse(version)
    options = servers.Options(
        command or (), url, env or (), secret or (), header or (), read or (), write or ()
    )
    execute = servers.execute_for(options, settings.cache_dir)
    offered = listing.list_tools(execute, settings)
    chosen = manifests.choose(offered, tool or ())
    if only_list:
        return print_json({"tools": chosen}) if as_json else _print_tools(chosen)
    names = manifests.skill_names(offered, prefix)
    skills = [
        manifests.describe(
            one,
            out / names[one["name"]] / "skill.yaml",
            execute,
            version=version,
            effects=manifests.hinted_effects(one) if effects is Effects.HINTED else effects.value,
        )
        for one in chosen
    ]
    manifests.write(skills, force=force)
    if as_json:
        described = [{key: value for key, value in vars(one).items() if key != "text"} for one in skills]
        return print_json({"skills": described, "execute": execute})
    return _print_skills(skills, execute, out)


def _print_tools(tools: list[dict[str, Any]]) -> None:
    width = max(len(tool["name"]) for tool in tools)
    for tool in tools:
        print(one_line(f"{tool['name']:{width}}  {brief(tool.get('description', ''), 80)}"))


def _print_skills(skills: list["Imported"], execute: dict[str, Any], out: Path) -> None:
    width = max(len(skill.name) for skill in skills)
    for skill in skills:
        hint = f" (the server hints {skill.hinted_effects})" if skill.hinted_effects != skill.effects else ""
        loosened = "; part of its schema is left for the server to check" if skill.left_out else ""
        print(f"{skill.name:{width}}  effects: {skill.effects}{hint}{loosened}")
    print()
    for key, verb in (("read_paths", "read"), ("write_paths", "write")):
        for path in execute.get(key, ()):
            print(f"The server may {verb} {one_line(path)}")
    for name in execute.get("secrets", ()):
        print(f"Each worker needs SKILLYARD_SECRET_{name}")
    if any(skill.effects == "once" != skill.hinted_effects for skill in skills):
        print("Under `once`, a tool's error is an unknown outcome. To trust the hints, add --effects hinted.")
    print(f"Look the manifests over, then: skillyard publish {one_line(shlex.quote(str(out)))}")

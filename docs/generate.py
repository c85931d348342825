"""`make reference`: writes the pages on settings, commands and HTTP routes from their descriptions in the code."""

import ast
import asyncio
import inspect
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from enum import EnumType
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin
from unittest.mock import MagicMock

import typer.main

from skillyard.cli.main import app
from skillyard.common.settings import Settings
from skillyard.console.entry import add_console
from skillyard.protocols.app import create_app

Schema = dict[str, Any]

FOLDER = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by `make reference` from the code. Edit the descriptions there. -->"

SETTINGS_INTRODUCTION = """# Settings

Settings are environment variables, and each name here follows `SKILLYARD_`, as in `SKILLYARD_LOG_LEVEL`. Give
orchestrators and workers the same ones. An empty variable counts as not set, and a value that does not fit
stops the command, with the variable's name. Give sizes as plain numbers of bytes. Traces follow the standard
`OTEL_*` variables."""

COMMANDS_INTRODUCTION = r"""# Commands

`skillyard COMMAND --help` prints the same text, and `skillyard --version` the version. All commands but
`skillyard mcp` need [the full package](client.md#installing).

- A command finds the server and its key in the [settings](settings.md) `SKILLYARD_URL` and `SKILLYARD_API_KEY`,
  or else in the local stack's folder. `--home DIR` names that folder, in place of `SKILLYARD_HOME` or
  `./.skillyard`.
- `--json` prints JSON in place of text.
- Give JSON inline, as `@FILE`, or as `-` for standard input. Use one of the last two for secrets, because other
  users of the machine can see a command line.
- Control characters and invisible marks in arguments, results, errors and logs are printed as escapes such as
  `\u001b`, so a skill or a model cannot hide text from an approver or drive the terminal."""

HTTP_INTRODUCTION = """# HTTP routes

[Call skills over HTTP](../guides/http.md) explains what the routes have in common: errors, idempotency keys,
streams and values. `/openapi.json` has the full type of every body and reply.

Each route names the [role](keys.md#roles) that its key needs, and `admin` includes every role. In a list's
query, `limit` is the most rows to give, and any other parameter without a description keeps only the rows that
have that value. In a path, write a `/` in a user's id as `%2F`."""

# The replies of several routes, which are described once.
OBJECTS = {
    "CallReply": "A call",
    "RequestReply": "A request",
    "SessionReply": "A session",
    "FileReply": "A file",
    "ScheduleReply": "A schedule",
    "DraftReply": "A draft",
    "RouteReply": "A logged search",
}
# A body's field is described once if this many routes have it.
SHARED_BY = 4


class Undescribed(Exception):
    """A setting, command, option or route has no description."""


def described(name: str, description: str | None) -> str:
    """The description as Markdown, with each paragraph on one line."""
    if not description:
        raise Undescribed(f"{name} has no description. Give it one in the code.")
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in description.split("\n\n"))
    # Code spans stay as they are, an option becomes one, and other marks are escaped.
    return re.sub(
        r"(`[^`]*`)|(--[a-z][a-z-]*)|[*\[|]",
        lambda found: found[1] or (f"`{found[2]}`" if found[2] else f"\\{found[0]}"),
        text,
    )


def table(*rows: tuple[str, ...]) -> str:
    head, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ("---",) * len(head), *body))


def code_list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def link(title: str, text: str) -> str:
    anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
    return f"[{text}](#{anchor})"


def number(value: float) -> str:
    return f"{value:,.15g}"


def bounds(least: float | None, most: float | None) -> str:
    if most is None:
        return f"at least {number(least)}" if least and least > 1 else ""
    if most >= 2**31:  # It only keeps the number within a column's type.
        return ""
    return f"at most {number(most)}" if least is None else f"{number(least)} to {number(most)}"


def without_null(schema: Schema) -> Schema:
    branches = [one for one in schema.get("anyOf", []) if one.get("type") != "null"]
    return {**branches[0], **schema} if len(branches) == 1 else schema


def settings_page() -> Iterator[str]:
    yield SETTINGS_INTRODUCTION
    schemas = Settings.model_json_schema()["properties"]
    # In the class, a comment is a heading, and a field's description is the string after it.
    for section in inspect.getsource(Settings).split("\n    # ")[1:]:
        title, source = section.split("\n", 1)
        nodes = ast.parse(f"if True:\n{source}").body[0].body  # type: ignore[attr-defined]
        rows = []
        for node, following in zip(nodes, [*nodes[1:], None], strict=True):
            if isinstance(node, ast.AnnAssign):
                name = ast.unparse(node.target)
                text = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else None
                rows.append(setting_row(name, described(name, text), without_null(schemas.pop(name))))
        yield f"## {title}"
        yield table(("setting", "default", "meaning"), *rows)
    if schemas:
        raise Undescribed(f"Put {', '.join(schemas)} under one of the headings in `Settings`.")


def setting_row(name: str, text: str, schema: Schema) -> tuple[str, str, str]:
    default = schema.get("default")
    if default in (None, "") or (schema.get("format") == "path" and Path(default).is_absolute()):
        shown = ""  # An absolute path differs from one machine to the next.
    elif name.endswith("_bytes"):
        power = (default.bit_length() - 1) // 10
        shown = f"{number(default / 1024**power)} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"
    else:
        shown = f"`{default if isinstance(default, str) else json.dumps(default)}`"
    if allowed := code_list(schema.get("enum", [])) or bounds(schema.get("minimum"), schema.get("maximum")):
        text += f" Allowed: {allowed}."
    return f"`{name.upper()}`", shown, text


def commands_page() -> Iterator[str]:
    yield COMMANDS_INTRODUCTION
    root: Any = typer.main.get_command(app)
    sections: dict[str, dict[str, Any]] = {}
    for name, command in root.commands.items():
        sections.setdefault(command.rich_help_panel, {})[name] = command
    overview = []
    for title, commands in sections.items():
        links = [link(f"skillyard {name}", f"`{name}`") for name in commands]
        overview.append((link(title, title), ", ".join(links)))
    yield table(("section", "commands"), *overview)
    for title, commands in sections.items():
        yield f"## {title}"
        for name, command in commands.items():
            yield from command_entry(f"skillyard {name}", command, "###")


def command_entry(name: str, command: Any, level: str) -> Iterator[str]:
    yield f"{level} `{name}`"
    yield described(name, command.help)
    if hasattr(command, "commands"):
        for word, subcommand in command.commands.items():
            yield from command_entry(f"{name} {word}", subcommand, f"{level}#")
        return
    usage, entries = [name], []
    for parameter in command.params:
        text, spelling = described(f"{name} {parameter.opts[0]}", parameter.help), spelled(parameter)
        usage.append(spelling if parameter.required or spelling.startswith("[") else f"[{spelling}]")
        # The introduction covers these two, but the demo's home has a default of its own.
        if parameter.opts[0] not in ("--home", "--json") or name == "skillyard demo":
            notes = f" ({'; '.join(found)})" if (found := parameter_notes(parameter)) else ""
            entries.append(f"- `{spelling}`{notes}: {text}")
    lines = [usage[0]]
    for word in usage[1:]:
        if len(lines[-1]) + len(word) > 80:
            lines.append("   ")
        lines[-1] += f" {word}"
    yield "\n".join(["```text", *lines, "```"])
    if entries:
        yield "\n".join(entries)


def spelled(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    names = "|".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return names
    value = "N" if parameter.min is not None else parameter.opts[0].rpartition("-")[2].upper()
    return f"{names} {parameter.metavar or value}"


def parameter_notes(parameter: Any) -> list[str]:
    kind = parameter.type_descriptor.annotation
    choices = get_args(kind) if get_origin(kind) is Literal else kind if isinstance(kind, EnumType) else ()
    notes = [code_list(choices), bounds(parameter.min, parameter.max)]
    if isinstance(parameter.show_default, str):
        notes.append(f"default: {parameter.show_default}")
    elif parameter.default:
        notes.append(f"default: `{parameter.default}`")
    return [note for note in notes if note]


class Field(NamedTuple):
    name: str
    notes: str
    description: str

    def __str__(self) -> str:
        return f"- `{self.name}` ({self.notes})" + (f": {self.description}" if self.description else "")


class Api:
    """The routes and schemas of the OpenAPI document."""

    def __init__(self) -> None:
        # The document comes from the routes alone, so no engine has to run.
        engine = MagicMock(single_sign_on=None)
        server = create_app(engine, asyncio.Event())
        add_console(server, engine)
        document = server.openapi()
        self.schemas: dict[str, Schema] = document["components"]["schemas"]
        self.routes: dict[str, Schema] = {
            f"{method.upper()} {path}": route
            for path, methods in document["paths"].items()
            for method, route in methods.items()
        }
        uses = Counter(field for route in self.routes.values() for field in self.body(route))
        self.shared = [field for field, count in uses.items() if count >= SHARED_BY]

    def resolved(self, schema: Schema) -> Schema:
        schema = without_null(schema)
        return {**self.schemas[schema["$ref"].rpartition("/")[2]], **schema} if "$ref" in schema else schema

    def field(self, name: str, schema: Schema, required: bool) -> Field:
        description, schema = without_null(schema).get("description"), self.resolved(schema)
        branches = [self.resolved(one) for one in schema.get("anyOf", []) if one.get("type") != "null"]
        kind = schema.get("format") or schema.get("type")
        notes = [kind or " or ".join(dict.fromkeys(one["type"] for one in branches)) or "any JSON"]
        if 0 < len(schema.get("enum", [])) <= 10:
            notes = [code_list(schema["enum"])]
        notes += ["required" if required else "", bounds(schema.get("minimum"), schema.get("maximum"))]
        if (default := schema.get("default")) not in (None, [], False):
            notes.append(f"default: `{default if isinstance(default, str) else json.dumps(default)}`")
        return Field(
            name, "; ".join(filter(None, notes)), described(name, description) if description else ""
        )

    def body(self, route: Schema) -> list[Field]:
        schema = self.resolved(json_schema_of(route.get("requestBody", {})))
        fields, required = schema.get("properties", {}), schema.get("required", [])
        names = sorted(fields, key=lambda name: name not in required)
        return [self.field(name, fields[name], name in required) for name in names]

    def reply(self, schema: Schema) -> tuple[str, str]:
        """The names of its fields, and a list of those that have descriptions."""
        fields = self.resolved(schema)["properties"]
        texts = {name: one["description"] for name, one in fields.items() if "description" in one}
        entries = [f"- `{name}`: {described(name, text)}" for name, text in texts.items()]
        names = code_list(fields)
        if len(fields) == 1 and "$ref" in (item := next(iter(fields.values())).get("items", {})):
            names += f", each of which {self.summary(item)[0]}"
        return names, "\n".join(entries)

    def summary(self, schema: Schema) -> tuple[str, str]:
        """The same, as the rest of a sentence. For one of `OBJECTS` that is a link."""
        if title := OBJECTS.get(schema["$ref"].rpartition("/")[2]):
            return f"is {link(title, title.lower())}", ""
        names, entries = self.reply(schema)
        return f"has {names}", entries


def json_schema_of(message: Schema) -> Schema:
    schema: Schema = message.get("content", {}).get("application/json", {}).get("schema", {})
    return schema


def http_page() -> Iterator[str]:
    api = Api()
    sections = defaultdict(list)
    for name, route in api.routes.items():
        sections[route["tags"][-1].capitalize()].append(name)
    yield HTTP_INTRODUCTION
    yield " · ".join(link(title, title) for title in [*sections, "Shared fields", "Objects"])
    for title, names in sections.items():
        yield f"## {title}"
        for name in names:
            yield from route_entry(api, name, api.routes[name])
    yield "## Shared fields"
    yield "Several routes take these in their bodies."
    yield "\n".join(map(str, api.shared))
    yield "## Objects"
    for name, title in OBJECTS.items():
        fields, entries = api.reply(api.schemas[name])
        yield from (f"### {title}", f"Its fields are {fields}.", entries)


def route_entry(api: Api, name: str, route: Schema) -> Iterator[str]:
    yield f"### `{name}`"
    yield (text := described(name, route.get("description")))
    if "\nRole: " not in text:
        raise Undescribed(f'End the docstring of {name} with a paragraph such as "Role: `call`."')
    for place, label in (("query", "Query:"), ("header", "Headers:")):
        if given := [one for one in route.get("parameters", []) if one["in"] == place]:
            yield label
            yield "\n".join(str(api.field(one["name"], one["schema"], one["required"])) for one in given)
    if body := api.body(route):
        entries = [str(field) for field in body if field not in api.shared]
        if shared := [field.name for field in body if field in api.shared]:
            entries.append(f"- {link('Shared fields', 'Shared fields')}: {code_list(shared)}")
        yield from ("Body:", "\n".join(entries))
    success = route["responses"]["200"]
    stream = " It can also be an event stream." if "text/event-stream" in success["content"] else ""
    if schema := json_schema_of(success):
        summary, descriptions = api.summary(schema)
        yield from (f"The reply {summary}.{stream}", descriptions)


def pages() -> dict[Path, str]:
    blocks = {"settings.md": settings_page(), "commands.md": commands_page(), "http.md": http_page()}
    return {FOLDER / name: "\n\n".join(filter(None, [*page, NOTICE])) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")

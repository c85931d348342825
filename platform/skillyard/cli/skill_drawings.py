"""Skills and their graph as text for a terminal, or as Mermaid."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from skillyard.cli.terminal import one_line, print_table
from skillyard.sdk.jsonvalues import dumps, shorten

Document = dict[str, Any]


def print_skills(skills: Iterable[Document]) -> None:
    rows = (
        (one["name"], _version(one), one["status"], one["exposure"], one["effects"], _purpose(one))
        for one in skills
    )
    print_table(("skill", "version", "status", "exposure", "effects", "description"), rows)


def print_skill(skill: Document) -> None:
    fields = {
        "skill": skill["name"],
        "version": _version(skill),
        "description": " ".join(skill["description"].split()),
        **{name: skill[name] for name in ("status", "owner", "category", "exposure")},
        "effects": skill["effects"] + (" (read-only)" if skill["read_only"] else ""),
        "actions": ", ".join(skill["actions"]),
        "uses": ", ".join(skill.get("uses", ())),
        "used by": ", ".join(skill.get("used_by", ())),
        "input": dumps(skill["input_schema"]),
        "output": skill["output_schema"] and dumps(skill["output_schema"]),
    }
    for name, value in fields.items():
        if value:
            print(f"{name:<13}{one_line(value)}")
    if versions := skill.get("versions"):
        print()
        print_table(
            ("version", "standing", "published (UTC)", "by"),
            (
                (one["version"], one["standing"], one["published_at"][:19], one["published_by"])
                for one in versions
            ),
        )


def traffic(release: Document) -> str:
    if release["candidate"] is None:
        return str(release["live"])
    share = release["percent"]
    return f"{release['live']} ({100 - share}%), {release['candidate']} ({share}%)"


def graph_lines(skills: Sequence[Document]) -> Iterator[str]:
    """A tree under each skill that no other uses. A skill's children are drawn only once."""
    uses = {_label(skill): skill["uses"] for skill in skills}
    used = {_label(child) for children in uses.values() for child in children}
    stack = [(skill, "", "") for skill in reversed(skills) if _label(skill) not in used]
    drawn = set()
    while stack:
        skill, branch, indent = stack.pop()
        label = _label(skill)
        again = label in drawn and uses[label]
        wanted = f"  ({skill['range']})" if skill.get("range") else ""
        yield one_line(f"{branch}{label}{wanted}{'  (see above)' if again else ''}")
        drawn.add(label)
        for position, child in enumerate([] if again else reversed(uses[label])):
            fork, rail = ("├── ", "│   ") if position else ("└── ", "    ")
            stack.append((child, indent + fork, indent + rail))


def mermaid_lines(skills: Sequence[Document]) -> Iterator[str]:
    # Numbered, because a skill may be named like one of Mermaid's keywords.
    ids = {_label(skill): f"s{number}" for number, skill in enumerate(skills)}
    yield "graph TD"
    for skill in skills:
        yield f'    {ids[_label(skill)]}["{skill["name"]} {skill["version"]}"]'
    for skill in skills:
        for child in skill["uses"]:
            wanted = re.sub(r"[^\w .^~=-]", lambda sign: f"#{ord(sign[0])};", child["range"] or "")
            arrow = f'-->|"{wanted}"|' if wanted else "-->"
            yield f"    {ids[_label(skill)]} {arrow} {ids[_label(child)]}"


def _label(skill: Document) -> str:
    return f"{skill['name']}@{skill['version']}"


def _version(skill: Document) -> str:
    release = skill.get("release")
    return traffic(release) if release and release["candidate"] else str(skill["version"])


def _purpose(skill: Document) -> str:
    return shorten(" ".join(skill["description"].split()), 60)

"""The authors' advice, placed in their files, for `check` and `publish`."""

from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

if TYPE_CHECKING:
    from skillyard.packs.loading import Loaded
    from skillyard.packs.problems import Problem
    from skillyard.search.advice import Recommendation

Strict = Annotated[bool, typer.Option("--strict", help="Fail on warnings and advice too.")]


class Advice(NamedTuple):
    problem: "Problem"
    finding: "Recommendation"

    @property
    def json(self) -> dict[str, Any]:
        said = {name: getattr(self.finding, name) for name in ("skill", "rule", "message", "fix")}
        return {"file": self.problem.shown_file, "line": self.problem.line, **said}


def advice_for(skills: list["Loaded"]) -> list[Advice]:
    from skillyard.search.advice import advise

    documents = {skill.build.manifest.name: skill.document for skill in skills}
    return sorted(
        (
            Advice(
                documents[one.skill].problem(one.place, f"{one.skill}: {one.message}. Fix: {one.fix}"), one
            )
            for one in advise([skill.build.manifest for skill in skills])
        ),
        key=lambda advice: advice.problem,
    )


def doubts(skills: list["Loaded"]) -> list["Problem"]:
    """All that `--strict` refuses."""
    from skillyard.packs import lint

    warnings = [warning for skill in skills for warning in lint.warnings(skill)]
    return warnings + [advice.problem for advice in advice_for(skills)]

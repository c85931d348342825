"""What a skill declares about itself, checked the same way wherever it came from."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictStr,
    field_validator,
    model_validator,
)

from skillyard.errors import Invalid
from skillyard.jsonvalues import shorten, storable
from skillyard.registry import semver
from skillyard.registry.schemas.soundness import Misplaced, check_input_schema, check_schema

NAME = r"[A-Za-z][A-Za-z0-9_-]{0,63}"
YEAR = 365 * 86_400

Effects = Literal["none", "idempotent", "once"]


def _rule(check: Callable[[Any], object]) -> AfterValidator:
    def validate(value: Any) -> Any:
        try:
            check(value)
        except Invalid as error:
            raise ValueError(str(error)) from None
        return value

    return AfterValidator(validate)


def _form(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> None:
        if not re.fullmatch(pattern, text):
            raise Invalid(f"{shorten(text, 70)!r} is not allowed; {advice}")

    return _rule(check)


def _check_text(text: str) -> None:
    if not text.strip():
        raise Invalid("is empty")
    if storable(text) != text:
        raise Invalid("holds a NUL character or a lone surrogate, which is not text")


def _check_use(use: str) -> None:
    name, at, versions = use.partition("@")
    if not re.fullmatch(NAME, name):
        raise Invalid(f"{shorten(use, 70)!r} is not a skill's name; write NAME or NAME@^1.2")
    if at:
        semver.check_range(versions)


def _check_condition(condition: str) -> None:
    import cel  # A fifth of a second, which most manifests need not pay.

    try:
        program = cel.compile(condition)
    except ValueError as error:
        cause = str(error).rpartition("<input>:")[2].splitlines()[0].partition(" expecting")[0]
        raise Invalid(f"is not a CEL condition ({cause}); write one such as args.amount > 1000") from None
    if "args" not in program.variables() and condition.strip() not in ("true", "false"):
        raise Invalid("does not look at the arguments; name them as in args.amount > 1000")


def _check_requirement(text: str) -> None:
    advice = "write a package's name and versions, such as icalendar>=6, with no option, path or URL"
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise Invalid(f"is not a requirement; {advice}") from None
    # An installer takes a name that ends like an archive for a local file.
    is_archive = re.search(r"\.(whl|zip|tar|tgz|tbz|txz|tlz|tar\.\w+)$", requirement.name, re.IGNORECASE)
    if requirement.url or is_archive or not text.isprintable() or re.search(r"[#$/\\]|\s-", text):
        raise Invalid(f"is not allowed; {advice}")


def _check_absolute(path: str) -> None:
    if not path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise Invalid(f"{shorten(path, 70)!r} is not an absolute path; start it with / and leave out ..")


def _entry(entry: str) -> str:
    file, colon, name = entry.partition(":")
    path = PurePosixPath(file)
    if path.is_absolute() or ".." in path.parts or "\\" in file:
        raise ValueError(f"{entry!r} leads out of the skill's folder; write a path inside it, such as run.py")
    if path.suffix != ".py" or (colon and not name.isidentifier()):
        raise ValueError(f"{entry!r} is not FILE or FILE:FUNCTION, such as run.py or run.py:main")
    return f"{path}:{name or 'run'}"


Text = Annotated[StrictStr, Field(max_length=10_000), _rule(_check_text)]
Label = Annotated[StrictStr, Field(max_length=200), _rule(_check_text)]
Name = Annotated[StrictStr, _form(NAME, "use up to 64 letters, digits, _ and -, starting with a letter")]
Action = Annotated[StrictStr, _form(r"[\w.:/-]{1,128}", "name one action, such as calendar.create")]
Secret = Annotated[StrictStr, _form(r"[A-Za-z_][A-Za-z0-9_]{0,127}", "use letters, digits and _")]
Queue = Annotated[StrictStr, _form(r"[A-Za-z0-9_-]{1,64}", "use up to 64 letters, digits, _ and -")]
AbsolutePath = Annotated[Text, _rule(_check_absolute)]
Count = Annotated[int, Field(strict=True, ge=1, le=1_000_000)]
Seconds = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=0, le=YEAR)]
Period = Annotated[float, Field(strict=True, allow_inf_nan=False, gt=0, le=YEAR)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Approval(Section):
    when: Annotated[StrictStr, Field(max_length=1000), _rule(_check_text), _rule(_check_condition)] | None = (
        None
    )
    expires_seconds: Period = 86_400.0


class RetryPolicy(Section):
    attempts: int = Field(3, strict=True, ge=1, le=100)
    backoff_seconds: Seconds = 0.5


class Breaker(Section):
    failures: Count = 5
    cooldown_seconds: Period = 60.0


class RateLimit(Section):
    calls: Count
    per_seconds: Period = 1.0


class Cache(Section):
    fresh_seconds: Seconds = 0.0
    stale_seconds: Seconds = 0.0

    @model_validator(mode="after")
    def _keeps_something(self) -> Self:
        if not (self.fresh_seconds or self.stale_seconds):
            raise ValueError("keeps nothing; set fresh_seconds or stale_seconds, or remove it")
        return self


class Execute(Section):
    runtime: Literal["python"] = "python"
    entry: Annotated[Text, AfterValidator(_entry)] = "run.py:run"
    timeout_seconds: float = Field(30.0, strict=True, allow_inf_nan=False, gt=0, le=86_400)
    memory_mb: int = Field(512, strict=True, ge=16, le=1_048_576)
    allowed_actions: tuple[Action, ...] = ()
    secrets: tuple[Secret, ...] = ()
    optional_secrets: tuple[Secret, ...] = ()
    requirements: tuple[Annotated[Label, _rule(_check_requirement)], ...] = ()
    queue: Queue = "default"
    network: StrictBool = True
    read_paths: tuple[AbsolutePath, ...] = ()
    write_paths: tuple[AbsolutePath, ...] = ()

    @field_validator("runtime", mode="before")
    @classmethod
    def _is_built(cls, runtime: Any) -> Any:
        if runtime in ("command", "http", "mcp", "workflow"):
            raise ValueError(f"the {runtime} runtime is not built yet; use python")
        return runtime


class Manifest(Section):
    name: Name
    version: Annotated[StrictStr, _rule(semver.parse)]
    description: Annotated[Text, AfterValidator(str.strip)]
    examples: tuple[Text, ...] = ()
    owner: Label | None = None
    category: Label | None = None
    exposure: Literal["hot", "cold", "internal"] = "cold"
    input_schema: Annotated[dict[str, Any], AfterValidator(check_input_schema)]
    output_schema: Annotated[dict[str, Any], AfterValidator(check_schema)] | None = None
    uses: tuple[Annotated[StrictStr, _rule(_check_use)], ...] = ()
    effects: Effects = "once"
    approval: Approval | None = None
    retry: RetryPolicy = RetryPolicy()
    breaker: Breaker | None = Breaker()
    rate_limit: RateLimit | None = None
    max_concurrency: Count | None = None
    cache: Cache | None = None
    polling: StrictBool = False
    execute: Execute

    @property
    def dependencies(self) -> dict[str, str | None]:
        """Each skill that this one may call, with its version range if it has one."""
        return {name: versions or None for name, _, versions in (use.partition("@") for use in self.uses)}

    @field_validator("approval", "breaker", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return {True: {}, False: None}[value] if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if len(self.dependencies) < len(self.uses):
            raise Misplaced(("uses",), "names a skill twice; keep one")
        if self.uses and "effects" not in self.model_fields_set:
            raise Misplaced(
                ("uses",), "needs `effects` beside it; a skill that only calls others has effects: none"
            )
        if self.cache and self.effects != "none":
            raise Misplaced(("cache",), f"needs effects: none, and this skill has effects: {self.effects}")
        return self

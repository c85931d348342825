"""What a caller or a parent asks for, before anything has been checked."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self
from uuid import UUID

from skillyard.common import large, offload
from skillyard.common.settings import Settings
from skillyard.errors import Code, Invalid, Rejection, TooLarge
from skillyard.manifest.schemas import repair
from skillyard.manifest.version import SkillVersion
from skillyard.sdk.jsonvalues import Unparsed, encode
from skillyard.sdk.undo import Plan
from skillyard.store.records import Call


class Digests:
    """Keyed, so that a digest of secret arguments cannot be matched against guesses."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def of(self, value: Any) -> bytes:
        canonical = json.dumps(value, sort_keys=True, default=str)
        return hashlib.blake2b(canonical.encode(), key=self._key, digest_size=20).digest()

    def signature(self, purpose: str, *parts: str) -> str:
        """For a URL. Users choose what other digests are made of, so each purpose has a key of its own."""
        return Digests(self.of(purpose)).of(parts).hex()


@dataclass(slots=True, kw_only=True)
class Submission:
    skill: str
    arguments: Any
    version: str | None = None
    idempotency_key: str | None = None
    traceparent: str | None = None
    span_attributes: str | None = None
    callback_url: str | None = None
    run_at: datetime | None = None
    occurrence: int = 1  # among its parent's children that are otherwise the same
    problem: str | None = None  # why there are no arguments to speak of
    text: str | None = None
    step: str | None = None  # tells it from an identical call elsewhere in its parent
    undo: Plan | None = None
    undoes: UUID | None = None
    retry_of: Call | None = None
    retried_by: str | None = None  # who asked for the retry of a root call
    unpublished: SkillVersion | None = None  # a draft on a test run, which no name resolves to
    expects_text: bool = False  # its protocol sends arguments as a string, so reading one is no repair
    repairs: list[str] = field(default_factory=list)

    def read(self, settings: Settings) -> Self:
        """Sets `text`, or `problem` if the arguments are not JSON within the limits."""
        if self.text is None and self.problem is None:
            try:
                value = self._from_text(settings) if isinstance(self.arguments, str) else self.arguments
                if value is None:  # Some providers write this for a tool that takes no arguments.
                    value = {}
                    self.repairs.append("read null as no arguments")
                self.arguments, self.text = value, encode_arguments(value, settings)
            except Invalid as error:
                self.problem = f"{error}."
                if isinstance(self.arguments, str):
                    with suppress(Invalid):  # what the model wrote goes on record, if it can
                        self.text = encode_arguments(self.arguments, settings)
                self.arguments = self.arguments if self.text else None
        return self

    async def identify(
        self, settings: Settings, digests: Digests, scope: list[Any], owner: str
    ) -> tuple[Self, bytes]:
        """It as `read`, and its fingerprint within `scope`. A large text is parsed in a helper, and stays text."""
        if not self.text and isinstance(self.arguments, str) and len(self.arguments) > large.INLINE_BYTES:
            limits = settings.model_dump(include={"max_arguments_bytes", "max_nesting"})
            sent = replace(self, retry_of=None, unpublished=None), limits, digests, scope
            # Without a helper it is read here, since a resend with any other fingerprint would not find its call.
            with suppress(offload.Stopped):
                read, fingerprint = await large.run(_identified, *sent, owner=owner, size=len(self.arguments))
                return replace(self, **read), fingerprint
        return self, digests.of([*self.read(settings).identity, *scope])

    def parsed(self) -> Any:
        return json.loads(self.arguments.text) if isinstance(self.arguments, Unparsed) else self.arguments

    def fields(self) -> dict[str, Any]:
        """The arguments that were read, or a `Rejection`."""
        if self.problem:
            raise Rejection(Code.INVALID_ARGUMENTS, self.problem)
        if not isinstance(arguments := self.parsed(), dict):
            raise Rejection(Code.INVALID_ARGUMENTS, "The arguments must be one JSON object, as in {}.")
        return arguments

    def _from_text(self, settings: Settings) -> Any:
        # Spaces and escapes may spell the same JSON at greater length.
        if len(self.arguments) > 3 * settings.max_arguments_bytes:
            raise TooLarge(f"The arguments are over the limit of {settings.max_arguments_bytes:,} bytes")
        self.repairs = [] if self.expects_text else [repair.FROM_TEXT]
        return repair.read_text(self.arguments, self.repairs)

    @property
    def identity(self) -> list[Any]:
        return [
            self.skill,
            self.version,
            self.arguments if self.text else self.problem,
            self.step,
            self.undoes,
        ]


def _identified(
    submission: Submission, limits: dict[str, Any], digests: Digests, scope: list[Any]
) -> tuple[dict[str, Any], bytes]:
    """In a helper process, which is given none of the other settings: what `read` sets, and the fingerprint."""
    fingerprint = digests.of([*submission.read(Settings.model_construct(**limits)).identity, *scope])
    if submission.text and len(submission.text) > large.INLINE_BYTES:
        submission.arguments = Unparsed(submission.text)
    read = {name: getattr(submission, name) for name in ("arguments", "text", "problem", "repairs")}
    return read, fingerprint


def encode_arguments(arguments: Any, settings: Settings) -> str:
    return encode(
        arguments, "arguments", max_bytes=settings.max_arguments_bytes, max_nesting=settings.max_nesting
    )

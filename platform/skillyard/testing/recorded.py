"""Runs a recorded call in this process, for `skillyard replay` and `compare`.

It is an offline run whose fakes are the server's record. It only reads from the server, and makes no call there.
"""

import base64
import io
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any
from unittest.mock import patch
from urllib.parse import quote
from uuid import uuid4

from skillyard.calls.submissions import Digests, Submission
from skillyard.client import Call, Client
from skillyard.common.scrubbing import MASK
from skillyard.common.settings import load_settings
from skillyard.errors import CallFailed, Code, Invalid, NotFound, SkillyardError
from skillyard.manifest.bundle import unpack
from skillyard.manifest.code import RUN_CODE
from skillyard.manifest.code import source as program_source
from skillyard.manifest.code.signatures import function_names
from skillyard.manifest.code.version import PROGRAM
from skillyard.manifest.model import Manifest
from skillyard.manifest.runtimes.execute import Execute
from skillyard.manifest.schemas import InputSchema
from skillyard.manifest.version import SkillVersion
from skillyard.sdk.context import Message
from skillyard.sdk.jsonvalues import dumps, shorten
from skillyard.store.files import StoredFile
from skillyard.store.journal import Entry
from skillyard.store.memory import MemoryUse
from skillyard.store.records import Error
from skillyard.testing.confinement import confine
from skillyard.testing.fakes import ChildCall
from skillyard.testing.files import OfflineFiles
from skillyard.testing.line import OfflineLine
from skillyard.testing.offline import OfflineSkill, Run
from skillyard.testing.sources import SkillCode, link_bundle
from skillyard_worker import waiting
from skillyard_worker.functions import describe_function
from skillyard_worker.isolation.jobs import MissingSecret, read_secrets
from skillyard_worker.isolation.preflight import confines_or_warns


class LeftRecord(SkillyardError):
    """The code asked for something that the record does not hold, and that cannot be had without an effect."""


@dataclass(frozen=True)
class Source:
    """A version's manifest and the folder of its files. None of it has been imported."""

    manifest: Manifest
    bundle: Path
    functions: dict[str, Message] = field(default_factory=dict)  # the skills that a model's program names

    @cached_property
    def parts(self) -> dict[str, "Source"]:
        """A workflow's HTTP steps, by `.step`."""
        parts = _version(self.manifest).parts
        return {name: Source(part.manifest, self.bundle) for name, part in parts.items()}

    @cached_property
    def input(self) -> InputSchema:
        return InputSchema(self.manifest.input_schema)

    def is_masked(self, call: Call, arguments: dict[str, Any]) -> bool:
        """A child's arguments may have its parent's secrets masked in them."""
        may_be = call.depth > 1 or call.skill == RUN_CODE or self.input.has_secrets
        return may_be and MASK in dumps(arguments)

    @cached_property
    def secrets(self) -> dict[str, str]:
        """Read where a worker would read them. A user's token is never sent out, so a secret stands in for it."""
        execute = self.manifest.execute
        with_tokens = execute.model_copy(
            update={"secrets": (*execute.secrets, *map(_token, execute.connections))}
        )
        try:
            return read_secrets(with_tokens, load_settings().secrets_dir)
        except MissingSecret as missing:
            raise Invalid(
                str(missing).replace("on this worker", f"here, and {self.manifest.name} needs it")
            ) from None


class Sources(ExitStack):
    """Fetches versions into temporary folders, which last as long as the `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self._root = Path(self.enter_context(TemporaryDirectory(prefix="skillyard-"))).resolve()
        self._fetched: dict[tuple[str, str | None], Source] = {}
        self._granted: list[Execute] = []
        self._linked: list[Path] = []

    def published(self, client: Client, name: str, version: str | None) -> Source:
        if "." in name:  # a workflow's HTTP step
            whole, _, part = name.partition(".")
            return self.published(client, whole, version).parts[f".{part}"]
        if (name, version) not in self._fetched:
            code = client.send("GET", f"/v1/skills/{quote(name, safe='')}/code", params={"version": version})
            unpack(content := base64.b64decode(code["bundle"]), folder := self._folder(), len(content))
            self._fetched[name, version] = Source(Manifest.from_stored(code["manifest"]), folder)
        return self._fetched[name, version]

    def working(self, path: Path, name: str) -> Source:
        return Source(link_bundle(path.resolve(), name, folder := self._folder(), load_settings()), folder)

    def program(self, client: Client, code: str) -> Source:
        """A model's program, which is given the live versions of the skills that it names."""
        listed = {one["name"]: one for one in client.send("GET", "/v1/skills")["skills"]}
        words, functions = set(program_source.words(code)), {}
        for skill, name in function_names(listed).items():
            if words & {skill, name} and listed[skill]["exposure"] != "internal":
                version = _version(self.published(client, skill, None).manifest)
                functions[name] = describe_function(version, name, listed[skill]["read_only"])
        uses = tuple(function["skill"] for function in functions.values())
        return Source(PROGRAM.manifest.model_copy(update={"uses": uses}), self._folder(), functions)

    def prepare(self, client: Client, source: Source) -> None:
        """Gathers the secrets and paths of the code, and of each child that could run here, for `confine`."""
        _require_runnable(source)
        confines_or_warns(load_settings())
        _ = source.secrets  # A missing one is reported before anything runs.
        listed = client.send("GET", "/v1/skills")["skills"] if source.manifest.uses else []
        unreached, reached = {one["name"] for one in listed if one["effects"] == "none"}, [source]
        for parent in reached:
            for name in list(filter(parent.manifest.covers, unreached)):
                unreached.remove(name)
                with suppress(Invalid, NotFound):
                    reached.append(self.published(client, name, None))
            for one in (parent, *parent.parts.values()):
                with suppress(Invalid):  # A child's is reported only if that child has to run.
                    _ = one.secrets
        self._granted = [one.manifest.execute for one in reached]
        self._linked = [path.resolve() for path in source.bundle.rglob("*") if path.is_symlink()]

    def confine(self) -> None:
        confine(self._root, self._granted, self._linked)

    def _folder(self) -> Path:
        return Path(mkdtemp(dir=self._root))


@dataclass
class Recording:
    """A call's record, and what one run has made of it."""

    client: Client
    call: Call
    sources: Sources
    trace: Callable[[str], None] = lambda _: None  # is told of each thing that the code asks for
    new_effects: list[str] = field(default_factory=list)  # what it would have scheduled besides
    has_begun: bool = False  # the code has been loaded
    fault: BaseException | None = None  # what stopped the run from outside the code

    def __post_init__(self) -> None:
        self._path = f"/v1/calls/{self.call.id}/recording"
        self.opened = self.client.send("POST", self._path)
        self.unused = {child["id"]: child for child in self.opened["children"]}
        self.unscheduled = {later["id"]: later["skill"] for later in self.opened["scheduled"]}

    @property
    def effects_left_out(self) -> list[str]:
        children = (
            one for one in self.unused.values() if not one["read_only"] and one["status"] != "rejected"
        )
        return [
            *(f"call {one['skill']}" for one in children),
            *(f"schedule {skill}" for skill in self.unscheduled.values()),
        ]

    def run(self, source: Source, arguments: dict[str, Any]) -> Run:
        """One attempt. An exception of the skill's is raised as it is, and so is `LeftRecord`."""
        return _run(source, arguments, self, is_child=False)

    def look_up(self, kind: str, data: Any, occurrence: int) -> tuple[bool, Any]:
        asked = {"kind": kind, "data": data, "occurrence": occurrence}
        entry = self.client.send("POST", f"{self._path}/lookup", json=asked)
        return entry["found"], entry["value"]


class _Identities(Digests):
    """Leaves an identity readable, so that the server can be asked for the entry that it names."""

    def of(self, value: Any) -> bytes:
        return json.dumps(value, sort_keys=True, default=str).encode()


class _RecordedLine(OfflineLine):
    digests = _Identities(b"")

    def __init__(self, recording: Recording, source: Source, is_child: bool, *offline: Any) -> None:
        super().__init__(*offline)
        self._recording, self._source, self._trace = recording, source, recording.trace
        recording.has_begun = True
        self._is_child = is_child  # one that the recorded call never made, and that so has no record
        self._asked: Counter[bytes] = Counter()
        self._handlers |= {"functions": self._functions, "similar_functions": self._similar_functions}
        # With no name to match, a file gets its recorded id only if its bytes are the same.
        for saved in [] if is_child else recording.opened["saved_files"]:
            blank: Any = dict.fromkeys(StoredFile.__dataclass_fields__)
            self.run.files.append(
                (saved["step"], StoredFile(**blank | {"id": saved["id"], "sha256": saved["sha256"]}))
            )

    async def _functions(self, _: Message) -> Message:
        functions, recorded = self._source.functions, len(self._recording.opened["children"])
        return {"value": {"functions": functions, "recorded_calls": recorded, "calls_left": None}}

    async def _similar_functions(self, _: Message) -> Message:
        return {"value": []}

    async def recall(self, entry: Entry) -> tuple[bool, str | None]:
        found, value = self._look_up(entry)
        if not entry[0].startswith("step:"):
            if not found:
                raise self._fail(LeftRecord("It asks for a list of tools that is not on record."))
            self._trace(f"tools: {_told(value)}")
            return True, dumps(value)
        self._trace(
            f"step {entry[0].removeprefix('step:')}: {_told(value) if found else 'not on record, so it runs'}"
        )
        return found, dumps(value) if found else None

    async def use_memory(self, entry: Entry, use: MemoryUse) -> str:
        found, value = self._look_up(entry)
        self._trace(
            f"memory.{use.action}: {_told(value) if found else 'not on record, so an empty memory is used'}"
        )
        local = await super().use_memory(entry, use)  # so that a new read sees an earlier write
        return dumps(value) if found else local

    async def wait(self, entry: Entry, asked: waiting.WaitRequest, withdrawn: Any) -> Message:
        if asked.kind == "time":
            self._trace("sleep: skipped")
            return {"value": {}}
        found, value = self._look_up(entry)
        what = f"the answer to {asked.question!r}" if asked.question else f"the event {asked.name!r}"
        if not found:
            raise self._fail(LeftRecord(f"It waits for {what}, which is not on record."))
        self._trace(f"{what}: {_told(value)}")
        return {"value": value}

    async def _schedule(self, entry: Entry, asked: Submission) -> str | Error:
        made_up, (found, call_id) = await super()._schedule(entry, asked), self._look_up(entry)
        if isinstance(made_up, Error):
            return made_up
        self._trace(
            f"schedule {asked.skill}: {_told(call_id) if found else 'not on record, and not scheduled'}"
        )
        if not found:
            self._recording.new_effects.append(
                f"schedule {asked.skill} with {shorten(asked.text or '', 200)}"
            )
            return made_up
        self._recording.unscheduled.pop(call_id, None)
        return str(call_id)

    def _fake(self, asked: Submission) -> ChildCall:
        name, source = asked.skill, self._source
        is_part = name.startswith(".") and name[1:] in self.manifest.execute.parts
        if asked.problem or not (is_part or self.manifest.covers(name)):
            return super()._fake(asked)
        try:
            if child := self._recorded_child(asked):
                outcome = (
                    child.result if child.error is None else f"{child.error.code}: {child.error.message}"
                )
                self._trace(f"call {name}: {_told(outcome)}")
                return ChildCall(name, asked.arguments, child.unwrap())
            recording = self._recording
            callee = (
                source.parts[name] if is_part else recording.sources.published(recording.client, name, None)
            )
            if callee.manifest.effects != "none":
                raise LeftRecord(
                    f"It calls {name} with {shorten(self.secrets.json(asked.text or ''), 300)}. "
                    f"That has effects, and is not on record.{self._instead(name)}"
                )
            self._trace(f"call {name}: not on record, and it changes nothing, so it runs here")
            return ChildCall(name, asked.arguments, self._run_child(callee, asked.arguments))
        except CallFailed as failure:
            failure.call_id = failure.call_id or str(uuid4())
            return ChildCall(name, asked.arguments, error=failure)
        except NotFound as missing:  # A glob in `uses` lets a model ask for any name.
            refusal = CallFailed(Code.UNKNOWN_SKILL, str(missing), status="rejected", call_id=str(uuid4()))
            return ChildCall(name, asked.arguments, error=refusal)
        except SkillyardError as error:
            raise self._fail(error) from None

    def _run_child(self, callee: Source, arguments: dict[str, Any]) -> Any:
        try:
            return _run(callee, arguments, self._recording, is_child=True).unwrap()
        except SkillyardError:
            raise
        except Exception as error:
            raise CallFailed(
                Code.EXCEPTION, f"{callee.manifest.name} raised {type(error).__name__}."
            ) from error

    def _recorded_child(self, asked: Submission) -> Call | None:
        if self._is_child:
            return None
        recording = self._recording
        self._asked[identity := self.digests.of(asked.identity)] += 1
        _, child_id = recording.look_up("call", asked.identity, self._asked[identity])
        masked = (
            one["id"]
            for one in recording.unused.values()
            if one["arguments"] is not None
            and (_short_name(one["skill"]), one["step"]) == (asked.skill, asked.step)
            and _fits(self.secrets.value(asked.arguments), one["arguments"])
        )
        if (child_id := child_id or next(masked, None)) is None:
            return None
        recording.unused.pop(child_id, None)
        if not (child := recording.client.get(child_id)).ended:
            raise LeftRecord(f"It calls {asked.skill}, whose recorded call is still {child.status}.")
        return child

    def _instead(self, name: str) -> str:
        same = (id for id, one in self._recording.unused.items() if _short_name(one["skill"]) == name)
        if self._is_child or (child_id := next(same, None)) is None:
            return ""
        return (
            f" The record has it with {shorten(dumps(self._recording.client.get(child_id).arguments), 300)}."
        )

    def _fail(self, error: BaseException) -> SkillyardError:
        self._recording.fault = self.fault or error
        super()._fail(error)
        return SkillyardError(str(error))

    def _look_up(self, entry: Entry) -> tuple[bool, Any]:
        kind, _, name = entry[0].partition(":")
        if self._is_child:
            return False, None
        try:
            return self._recording.look_up(
                kind, name if kind == "step" else json.loads(bytes.fromhex(name)), entry[1]
            )
        except SkillyardError as error:  # The skill must not take it for an answer.
            raise self._fail(error) from None


@dataclass(kw_only=True)
class _RecordedFiles(OfflineFiles):
    """Fetches a file of the call's user when the code first asks for it."""

    client: Client

    def owned(self, ids: list[str]) -> list[StoredFile]:
        for id in set(ids) - self._files.keys():
            with suppress(NotFound):
                file = self.client.download(id, data := io.BytesIO())
                if (file.tenant_id, file.user_id) == self.owner()[1:]:
                    self.keep(id, file.name, file.type, data.getvalue())
        return super().owned(ids)


def _run(source: Source, arguments: dict[str, Any], recording: Recording, *, is_child: bool) -> Run:
    _require_runnable(source)
    call, secrets, providers = recording.call, dict(source.secrets), source.manifest.execute.connections
    tokens = {provider: secrets.pop(_token(provider)) for provider in providers}
    with _in_scratch():
        try:
            code = SkillCode(source.manifest, source.bundle, secrets)
        except ModuleNotFoundError as error:
            needs = ", ".join(source.manifest.execute.requirements) or "none"
            raise Invalid(
                f"{source.manifest.name} imports {error.name}, which is not installed here. Its requirements: {needs}."
            ) from None
        skill = OfflineSkill(
            code,
            secrets=secrets,
            tokens=tokens,
            tenant_id=call.tenant_id,
            user_id=call.user_id,
            context=recording.opened["context"],
            session_id=call.session_id,
        )
        skill.files = _RecordedFiles(skill.settings, skill.files.owner, client=recording.client)
        skill.new_line = partial(_RecordedLine, recording, source, is_child)
        own = {
            "call_id": call.id,
            "idempotency_key": recording.opened["idempotency_key"],
            "attempt": call.attempts or 1,
        }
        try:
            return skill.run_as(arguments, request_id=call.request_id, **{} if is_child else own)
        finally:
            code.close()


@contextmanager
def _in_scratch() -> Iterator[None]:
    """As on a worker, a skill's working directory and home are a folder that is thrown away."""
    with (
        TemporaryDirectory() as scratch,
        chdir(scratch),
        patch.dict(os.environ, HOME=scratch, TMPDIR=scratch),
    ):
        yield


def _require_runnable(source: Source) -> None:
    if source.manifest.execute.runtime == "mcp":
        raise Invalid(f"{source.manifest.name} is a tool of an MCP server, which only a worker can host.")


def _version(manifest: Manifest) -> SkillVersion:
    return SkillVersion(0, manifest.name, manifest.version, manifest, "", None)


def _short_name(skill: str) -> str:
    """A workflow calls its own HTTP step `.step`, and the record has it as `workflow.step`."""
    return skill[max(skill.find("."), 0) :]


def _token(provider: str) -> str:
    return f"{provider.upper().replace('-', '_')}_TOKEN"


def _fits(sent: Any, recorded: Any) -> bool:
    """Whether the arguments could be the recorded ones, which have masks for secrets and may have gained defaults."""
    if isinstance(sent, dict) and isinstance(recorded, dict):
        return all(name in recorded and _fits(value, recorded[name]) for name, value in sent.items())
    if isinstance(sent, list) and isinstance(recorded, list):
        return len(sent) == len(recorded) and all(map(_fits, sent, recorded))
    return bool(recorded in (MASK, sent))


def _told(value: Any) -> str:
    return f"{shorten(dumps(value), 200)}, from the record"

import json
import socket
import threading
from base64 import b64encode
from typing import Annotated
from urllib.parse import unquote

import pytest
import uvicorn
from fastapi import Cookie, Depends, FastAPI, Form, Header, HTTPException, Query
from fastapi.security import APIKeyHeader, HTTPBasic, HTTPBasicCredentials
from pydantic import BaseModel, Field
from typer.testing import CliRunner

from skillyard.cli.main import app
from skillyard.common.scrubbing import Scrubber
from skillyard.errors import Conflict, Invalid, Rejection, SkillError
from skillyard.manifest.model import Manifest
from skillyard.manifest.schemas import InputSchema
from skillyard.packs import yamlfile
from skillyard_worker.runtimes.http import build_request
from support.forms import slow

TEXT, LIST, OBJECT = {"type": "string"}, {"type": "array", "items": {}}, {"type": "object"}
SERVER = "https://api.example.com"


@pytest.fixture
def run_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (
        CliRunner().invoke(app, ["import", "openapi", *words], catch_exceptions=False).stdout
    )


@pytest.fixture
def imported(run_import, tmp_path):
    """Imports a document with these paths, and gives the report with each skill's manifest in it."""

    def run(paths, *words, **top):
        document = {
            "openapi": "3.0.3",
            "info": {"title": "Shop"},
            "servers": [{"url": SERVER}],
            "paths": paths,
        }
        (tmp_path / "api.json").write_text(json.dumps(document | top))
        report = json.loads(run_import("api.json", "--json", "--force", *words))
        for skill in report["skills"]:
            skill["manifest"] = Manifest.model_validate(yamlfile.read(tmp_path / skill["file"]).value)
        return report

    return run


@pytest.fixture
def one(imported):
    def run(*words, path="/a", method="post", top=None, **operation):
        [skill] = imported({path: {method: operation}}, *words, **(top or {}))["skills"]
        return skill

    return run


def request_of(skill, arguments=None, **secrets):
    manifest = skill["manifest"]
    values = {
        f"args.{name}": one for name, one in InputSchema(manifest.input_schema).check(arguments or {}).items()
    }
    values |= {f"secrets.{name}": value for name, value in secrets.items()} | {"ctx.idempotency_key": "key"}
    return build_request(manifest.execute.model_dump(), values)


def accepts(skill, **arguments):
    try:
        InputSchema(skill["manifest"].input_schema).check(arguments)
    except Rejection:
        return False
    return True


def body(schema, media_type="application/json", **media):
    return {"required": True, "content": {media_type: {"schema": schema, **media}}}


def ref(name, kind="schemas"):
    return {"$ref": f"#/components/{kind}/{name}"}


class Part(BaseModel):
    name: str = Field(min_length=1)
    in_stock: bool = True
    parts: list["Part"] = []


@pytest.fixture(scope="module")
def shop():
    api = FastAPI(title="Shop")

    @api.put("/parts/{name}", operation_id="put_part")
    def put_part(name: str, part: Part, key: Annotated[str, Depends(APIKeyHeader(name="X-Key"))]):
        return {"at": name, "given": part.model_dump(exclude_unset=True), "is_known": key == "t0ps3cret"}

    @api.get("/parts", operation_id="find_parts")
    def find_parts(
        tag: Annotated[list[str], Query()],
        x_shop: Annotated[str | None, Header()] = None,
        basket: Annotated[str | None, Cookie()] = None,
    ):
        if "gone" in tag:
            raise HTTPException(404, "No such tag.")
        return [tag, x_shop, basket]

    @api.post("/orders", operation_id="order")
    def order(
        count: Annotated[int, Form()],
        idempotency_key: Annotated[str, Header()],
        login: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())],
    ):
        return [count, idempotency_key, login.username, login.password == "p:sword"]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(api, log_config=None, lifespan="off", loop="asyncio"))
        serving = threading.Thread(target=server.run, args=([listener],))
        serving.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        serving.join()


def test_an_application_answers_the_skills_imported_from_it(run_import, shop, tools, tmp_path):
    said = run_import(f"{shop}/openapi.json")
    assert f"Requests go to {shop}" in said and "SKILLYARD_SECRET_SHOP_HTTPBASIC: USER:PASSWORD" in said
    skills = tools.load(tmp_path / "imported")
    effects = {name: skill.manifest.effects for name, skill in skills.items()}
    assert effects == {"put_part": "idempotent", "find_parts": "none", "order": "idempotent"}
    secrets = {"SHOP_APIKEYHEADER": "t0ps3cret", "SHOP_HTTPBASIC": "ada:p:sword"}

    def call(skill, **arguments):
        return tools.result(skills[skill], skills[skill].input.check(arguments), secrets=secrets)

    assert call("put_part", name="a b?", body_name="Axle", parts=[{"name": "Nut"}]) == {
        "at": "a b?",
        "given": {"name": "Axle", "parts": [{"name": "Nut"}]},
        "is_known": True,
    }
    assert call("find_parts", tag=["a&b", "c"], basket="b7", **{"x-shop": "eu"}) == [["a&b", "c"], "eu", "b7"]
    assert call("order", count=2) == [2, "key", "ada", True]
    with pytest.raises(Rejection, match=r"parts\[0\].name"):
        call("put_part", name="a", body_name="Axle", parts=[{"name": ""}])


def test_imported_skills_are_published_and_called(run_import, shop, cluster, tmp_path):
    run_import(f"{shop}/openapi.json", "--prefix", "openapi", "--path", "/parts")
    cluster.publish(tmp_path / "imported")

    def call(tag):
        given = {"skill": "openapi_find_parts", "arguments": {"tag": [tag]}}
        return cluster.http().post("/v1/calls", json=given).json()

    assert call("a")["result"] == [["a"], None, None]
    assert "No such tag." in call("gone")["error"]["message"]


@pytest.mark.parametrize(
    ("place", "written", "value", "sent"),
    [
        ("query", {"schema": LIST}, ["a", "b"], "/a?v=a&v=b"),
        ("query", {"schema": LIST, "explode": False}, ["a,b", 1], "/a?v=a%2Cb,1"),
        ("query", {"schema": LIST, "style": "pipeDelimited"}, ["a", "b"], "/a?v=a%7Cb"),
        ("query", {"schema": LIST, "style": "spaceDelimited"}, ["a", "b"], "/a?v=a%20b"),
        ("query", {"schema": OBJECT}, {"x": 1, "y": [True, 2]}, "/a?x=1&y=true&y=2"),
        ("query", {"schema": OBJECT, "explode": False}, {"x": 1}, "/a?v=x,1"),
        ("query", {"schema": OBJECT, "style": "deepObject"}, {"x": ["&"]}, "/a?v%5Bx%5D%5B0%5D=%26"),
        ("query", {"content": {"application/json": {"schema": LIST}}}, [1], "/a?v=%5B1%5D"),
        ("path", {"schema": LIST}, ["a/", "b"], "/a/a%2F,b"),
        ("path", {"schema": TEXT | {"nullable": True}, "style": "label"}, "x", "/a/.x"),
        ("path", {"schema": LIST, "style": "matrix"}, [1, 2], "/a/;v=1,2"),
        ("header", {"schema": LIST}, [1, 2], "1,2"),
        ("cookie", {"schema": TEXT}, "a; admin=1", "v=a%3B%20admin=1"),
    ],
)
def test_a_parameter_is_sent_in_its_style(one, place, written, value, sent):
    skill = one(
        path="/a/{v}" if place == "path" else "/a", parameters=[{"name": "v", "in": place, **written}]
    )
    request = request_of(skill, {"v": value})
    assert (
        request.headers.get("v") or request.headers.get("Cookie") or request.url.raw_path.decode()
    ) == sent


def test_references_shared_parameters_and_awkward_names(imported):
    components = {
        "parameters": {"id": {"name": "id", "in": "path", "schema": TEXT}},
        "requestBodies": {"new": body({"properties": {"id": TEXT, "a}b": TEXT}})},
        "responses": {"ok": {"content": {"application/xml": {}, "application/json": {}}}},
    }
    shared = [ref("id", "parameters"), {"name": "page[size]", "in": "query", "schema": TEXT}]
    operation = {
        "parameters": [{"name": "page[size]", "in": "query", "schema": {"type": "integer"}}],
        "requestBody": ref("new", "requestBodies"),
        "responses": {"200": ref("ok", "responses")},
    }
    [skill] = imported({"/a/{id}": {"parameters": shared, "post": operation}}, components=components)[
        "skills"
    ]
    request = request_of(skill, {"id": "1", "page_size": 5, "body_id": "2", "a_b": "3"})
    assert (unquote(str(request.url)), request.headers["Accept"]) == (
        f"{SERVER}/a/1?page[size]=5",
        "application/json",
    )
    assert json.loads(request.content) == {"id": "2", "a}b": "3"}
    assert "The argument body_id is sent as id, in the body" in skill["notes"]


def test_schemas_keep_their_meaning(one):
    pet = {
        "required": ["id", "age"],
        "properties": {
            "id": TEXT | {"readOnly": True},
            "age": {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "example": 3},
            "kind": TEXT | {"enum": ["cat", 7], "nullable": True, "default": "cat"},
            "mother": {"allOf": [ref("Pet")], "nullable": True},
            "pin": TEXT | {"format": "password"},
            "either": {"oneOf": [OBJECT, OBJECT]},
        },
    }
    skill = one(requestBody=body({"allOf": [ref("Pet")]}), top={"components": {"schemas": {"Pet": pet}}})
    assert accepts(skill, age=1, kind=None, mother={"age": 9, "kind": "7", "mother": None}, either={})
    assert not any(accepts(skill, **{"age": 1, **bad}) for bad in ({"age": 0}, {"id": "x"}, {"mother": {}}))
    assert json.loads(request_of(skill, {"age": 1}).content) == {"age": 1}
    fields = skill["manifest"].input_schema["properties"]
    assert (fields["age"]["examples"], fields["kind"]["description"]) == ([3], 'Default: "cat".')
    assert fields["pin"]["writeOnly"]


@pytest.mark.parametrize(
    ("written", "arguments", "content_type", "sent"),
    [
        (body(LIST), {"body": [1]}, "application/json", b"[1]"),
        (body({"properties": {"a": TEXT}, "additionalProperties": True}), {"body": {"b": 1}}, "", b'{"b":1}'),
        (body({"properties": {"a": TEXT}, "required": ["a"]}) | {"required": False}, {}, "", b""),
        (body({"properties": {"a": TEXT}}, "application/merge-patch+json"), {}, "application/merge-", b"{}"),
        (body(TEXT, "text/csv"), {"body": "a,b"}, "text/csv", b"a,b"),
        (body(OBJECT, "application/x-www-form-urlencoded"), {"body": {"a": 1}}, "application/x-www", b"a=1"),
        (
            body(
                {"properties": {"a": OBJECT}},
                "application/x-www-form-urlencoded",
                encoding={"a": {"style": "deepObject"}},
            ),
            {"a": {"b": 1}},
            "application/x-www",
            b"a%5Bb%5D=1",
        ),
    ],
)
def test_bodies(one, written, arguments, content_type, sent):
    request = request_of(one(requestBody=written), arguments)
    assert request.content == sent and request.headers.get("Content-Type", "").startswith(content_type)


def test_a_multipart_form_is_sent_without_its_optional_file(one):
    skill = one(
        requestBody=body({"properties": {"a": TEXT, "f": {"format": "binary"}}}, "multipart/form-data")
    )
    request = request_of(skill, {"a": "é"})
    boundary = request.headers["Content-Type"].partition("boundary=")[2]
    assert request.content.decode().endswith(f'name="a"\r\n\r\né\r\n--{boundary}--\r\n')
    assert skill["notes"] == ["Left out: the form's f, which is a file"]


def test_security_schemes_become_secrets(one):
    schemes = {
        "basic": {"type": "http", "scheme": "basic"},
        "oauth": {"type": "oauth2"},
        "flow": {"type": "oauth2"},
        "key": {"type": "apiKey", "in": "query", "name": "key"},
        "sid": {"type": "apiKey", "in": "cookie", "name": "sid"},
    }
    top = {"components": {"securitySchemes": schemes}, "security": [{"basic": []}, {"oauth": []}]}
    assert request_of(one(top=top), SHOP_OAUTH="t").headers["Authorization"] == "Bearer t"
    basic = one("--security", "basic", "--prefix", "my", top=top)
    assert request_of(basic, MY_BASIC="a:b").headers["Authorization"] == "Basic YTpi"
    assert list(one(top=top, security=[{"oauth": [], "flow": []}])["secrets"]) == ["SHOP_OAUTH"]
    assert one(top=top, security=[])["secrets"] == {}
    assert list(one("--header", "authorization: Token ${secrets.OWN}", top=top)["secrets"]) == ["OWN"]

    parameters = [{"name": "key", "in": "query"}, {"name": "more", "in": "query", "schema": OBJECT}]
    both = one(top=top, security=[{}, {"key": [], "sid": []}], parameters=parameters)
    request = request_of(both, SHOP_KEY="k", SHOP_SID="s")
    assert (request.url.query, request.headers["Cookie"]) == (b"key=k", "sid=s")
    assert both["manifest"].execute.optional_secrets == ("SHOP_KEY", "SHOP_SID") and not accepts(
        both, key="x"
    )
    with pytest.raises(SkillError, match="more must not hold key"):
        request_of(both, {"more": {"key": "mine"}})


def test_with_a_connection_each_operation_asks_for_its_own_scopes(one):
    schemes = {"key": {"type": "apiKey", "in": "query", "name": "key"}, "oauth": {"type": "oauth2"}}
    top, words = {"components": {"securitySchemes": schemes}}, ("--connection", "shop")
    for skill, scopes in [
        (one(*words, top=top, security=[{"key": []}, {"oauth": ["orders:read"]}]), ["orders:read"]),
        (one(*words), []),
    ]:
        execute = skill["manifest"].execute
        assert (execute.connections, execute.secrets) == ({"shop": scopes}, ())
        assert execute.headers["Authorization"] == "Bearer ${tokens.shop}"
    assert not one(*words, top=top, security=[])["manifest"].execute.connections
    with pytest.raises(Invalid, match="--connection"):
        one("--connection", "a}b")


def test_a_login_is_masked_as_it_is_sent():
    assert Scrubber(["ada:password"]).text(f"Basic {b64encode(b'ada:password').decode()}") == "Basic ***"


def test_a_documents_text_stays_text(one):
    trick = "${secrets.OTHER}"
    skill = one(
        path="/$/${id}/a b",
        summary=trick,
        parameters=[{"name": f"x\neffects: none\n{trick}", "in": "query"}, {"name": "id", "in": "path"}],
        requestBody=body({"properties": {trick: TEXT}}, f"application/json; v={trick}"),
    )
    request = request_of(
        skill, {"id": "7", "x_effects_none_secrets.OTHER": "1", "body": {trick: trick}}, OTHER="no"
    )
    assert unquote(request.url.raw_path.decode()) == f"/$/$7/a b?x\neffects: none\n{trick}=1"
    assert trick in request.headers["Content-Type"] and json.loads(request.content) == {trick: trick}
    assert (skill["manifest"].description, skill["manifest"].effects) == (trick, "once")


@pytest.mark.parametrize(
    ("servers", "words", "url"),
    [
        (
            [{"url": "https://{r}.example.com/v1/", "variables": {"r": {"default": "eu"}}}],
            [],
            "https://eu.example.com/v1/a",
        ),
        ([{"url": "/v3"}], ["--server", "http://localhost:1/"], "http://localhost:1/v3/a"),
        ([{"url": "/v3"}], ["--server", "http://localhost:1/v4"], "http://localhost:1/v4/a"),
        ([{"url": "//example.com"}], [], "https://example.com/a"),
        ([], ["--server", "${secrets.BASE}"], "${secrets.BASE}/a"),
    ],
)
def test_servers(one, servers, words, url):
    assert one(*words, top={"servers": servers})["manifest"].execute.url == url


def test_names_do_not_depend_on_order_or_choice(imported, run_import):
    paths = {
        "/a": {"get": {"operationId": "same", "tags": ["x"]}, "post": {"operationId": "same"}},
        "/a/{id}": {"get": {}, "patch": {"operationId": "long/" * 20}},
        "/a/id": {"get": {"deprecated": True}},
    }

    def names(paths, *words):
        return {(one["method"], one["path"]): one["name"] for one in imported(paths, *words)["skills"]}

    every = names(paths)
    assert len(set(every.values())) == 5 and every == names(dict(reversed(paths.items())))
    chosen = names(paths, "--tag", "x", "--path", "/a/i*", "--operation", "long/*")
    assert chosen == {key: every[key] for key in [("GET", "/a"), ("GET", "/a/id"), ("PATCH", "/a/{id}")]}
    assert "same_post_a  POST /a" in run_import("api.json", "--list")
    with pytest.raises(Invalid, match=r"no operation sam_get_a\. Did you mean same_get_a"):
        run_import("api.json", "--operation", "sam_get_a")
    run_import("api.json")
    with pytest.raises(Conflict, match="Nothing was written"):
        run_import("api.json", "--version", "1.1.0")


def test_what_cannot_be_expressed_is_reported(imported, run_import):
    matrix = {"name": "m", "in": "path", "style": "matrix", "explode": True, "schema": LIST}
    loose = {"properties": {"a": {"$ref": "other.yaml#/A"}, "b": {"pattern": r"(a)\1"}, "c": {"not": TEXT}}}
    paths = {
        "/a": {
            "post": {"requestBody": body(loose), "callbacks": {"done": {}}},
            "put": {"requestBody": body(TEXT, "image/png")},
            "get": {"parameters": [{"$ref": "https://example.invalid/p"}]},
            "patch": {"security": [{"digest": []}]},
            "delete": {"parameters": [ref("loop", "parameters")]},
            "options": {},
        },
        "/{m}": {"get": {"parameters": [matrix]}},
        "/b": {"$ref": "b.yaml"},
    }
    components = {
        "securitySchemes": {"digest": {"type": "http", "scheme": "digest"}},
        "parameters": {"loop": ref("loop", "parameters")},
    }
    report = imported(paths, components=components, webhooks={"ping": {}})
    causes = ["image/png", "another file", "digest", "refers to itself", "OPTIONS", "matrix"]
    assert all(cause in one["reason"] for cause, one in zip(causes, report["left_out"], strict=True))
    notes = [*report["skills"][0]["notes"], *report["notes"]]
    causes = ["other.yaml", "`not`", "b.pattern", "callbacks", "/b", "ping"]
    assert all(cause in note for cause, note in zip(causes, notes, strict=True))
    said = run_import("api.json")
    assert all(note in said for note in notes) and "put_a (PUT /a) is left out" in said
    with pytest.raises(Invalid, match=r"(?s)Nothing was written.*image/png"):
        run_import("api.json", "--operation", "put_a", "--operation", "post_a")


@slow
def test_a_huge_schema_is_cut_and_keeps_its_secrets(one):
    schemas = {
        f"S{n}": {"properties": {f"f{k}": ref(f"S{n * 9 + k + 1}") for k in range(9)}} for n in range(820)
    }
    schemas |= {f"S{n}": TEXT for n in range(820, 7381)} | {"S820": TEXT | {"writeOnly": True}}
    skill = one(
        requestBody=body(ref("S0")), description="x" * 50_000, top={"components": {"schemas": schemas}}
    )
    assert any("for size" in note for note in skill["notes"]) and len(skill["manifest"].description) == 4000
    given = {"f0": {"f0": {"f0": {"f0": "hunter2"}}}}
    assert accepts(skill, **given) and InputSchema(skill["manifest"].input_schema).mask(given)[1] == [
        "hunter2"
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_people_save_it(run_import, tmp_path, encoding):
    text = f"""openapi: 3.1.0
servers: [{{url: "{SERVER}"}}]
paths:
  /a:
    get:
      parameters: [{{name: on, in: query, schema: {{enum: [no, 2024-01-01, 007]}}}}]
      responses: {{200: {{}}}}
"""
    (tmp_path / "api.yaml").write_text(text, encoding, newline="\r\n")
    run_import("api.yaml")
    schema = yamlfile.read(tmp_path / "imported/get_a/skill.yaml").value["input_schema"]
    assert schema["properties"] == {"on": {"enum": ["no", "2024-01-01", "007"]}}


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        ('swagger: "2.0"', [], "is Swagger 2"),
        ("openapi: 4.0.0", [], "only 3.0 and 3.1"),
        ("", [], "no `openapi` key"),
        ("<!doctype html>", [], "is a web page"),
        ('{"openapi": "3.0.0",}', [], "not valid JSON.*line 1"),
        ("openapi: 3.0.0\npaths: [", [], r"api:\d: is not valid YAML"),
        ("openapi: 3.0.0\nx: \x01", [], "api:2: holds the control character"),
        ("[" * 100_000, [], "nested more than"),
        ("openapi: 3.0.0", [], "no operation"),
        ("openapi: 3.0.0\npaths: {/a: {get: {}, put: {}}}", [], "get_a and 1 more: .*--server"),
        ("", ["--server", "example.com"], "--server is not an address"),
        ("", ["--header", "X-Api-Key: hunter2"], "looks like a credential"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named(run_import, tmp_path, text, words, cause):
    (tmp_path / "api").write_text(text)
    with pytest.raises(Invalid, match=cause):
        run_import("api", *words)
    assert not (tmp_path / "imported").exists()


def test_apis_with_a_frameworks_default_title_do_not_share_a_secret(one):
    schemes = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    top = {"info": {"title": "FastAPI"}, "components": schemes, "security": [{"key": []}]}
    assert list(one(top=top)["secrets"]) == ["API_EXAMPLE_COM_KEY"]
    assert list(one("--server", "http://crm:8000/v1", top=top)["secrets"]) == ["CRM_8000_KEY"]

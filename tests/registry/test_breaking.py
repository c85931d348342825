import pytest

from skillyard.registry.breaking import breaking_changes
from support.registry import takes

TEXT, INTEGER, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))
CONDITION = {"if": {"required": ["b"]}, "then": {"properties": {"a": {"minimum": 1}}}}


def array(items):
    return {"type": "array", "items": items}


def optional(schema):
    return {"anyOf": [schema, NULL]}


def with_model(model, name="Guest"):
    """As pydantic writes `guest: Guest | None`."""
    return takes(guest=optional({"$ref": f"#/$defs/{name}"})) | {"$defs": {name: model}}


def tree(**fields):
    return takes(children=array({"$ref": "#"}), **fields)


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        (takes(a=TEXT), takes(), "`a` is removed or renamed"),
        (takes(a=TEXT), takes(b=TEXT), "`a` is removed or renamed"),
        (takes(a=TEXT), takes(a=INTEGER), "`a` is retyped from string to integer"),
        (takes(a=NUMBER), takes(a=INTEGER), "`a` is retyped from number to integer"),
        (takes(a={}), takes(a=TEXT), "`a` is retyped from any type to string"),
        (takes(a=optional(TEXT)), takes(a=TEXT), "`a` is retyped from null or string to string"),
        (takes(a={"enum": ["1"]}), takes(a={"enum": [1]}), "`a` is retyped from string to integer"),
        (takes(a=takes(b=TEXT)), takes(a=TEXT), "`a` is retyped from object to string"),
        (takes(a=TEXT), takes(["a"], a=TEXT), "`a` is newly required"),
        (takes(), takes(["a"], a=TEXT), "`a` is newly required"),
        (takes(a=TEXT), takes(a=TEXT) | {"allOf": [{"required": ["a"]}]}, "`a` is newly required"),
        (takes(a=takes(b=TEXT)), takes(a=takes()), "`a.b` is removed or renamed"),
        (takes(a=array(TEXT)), takes(a=array(INTEGER)), "`a[]` is retyped from string to integer"),
        (takes(a={"type": "array"}), takes(a=array(TEXT)), "`a[]` is retyped from any type to string"),
        (takes(a=array(takes(b=TEXT))), takes(a=array(takes(["b"], b=TEXT))), "`a[].b` is newly required"),
        (
            takes(a={"additionalProperties": TEXT}),
            takes(a={"additionalProperties": INTEGER}),
            "`a{}` is retyped from string to integer",
        ),
        (with_model(takes(email=TEXT)), with_model(takes(mail=TEXT)), "`guest.email` is removed or renamed"),
        (with_model(takes(a=TEXT)), with_model(takes(["a"], a=TEXT)), "`guest.a` is newly required"),
        (takes(a=NUMBER) | CONDITION, takes(a=TEXT) | CONDITION, "`a` is retyped from number to string"),
        (tree(size=NUMBER), tree(size=TEXT), "`size` is retyped from number to string"),
    ],
)
def test_a_breaking_change_names_its_field(old, new, change):
    assert breaking_changes(old, new) == [change]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (takes(a=TEXT), takes(a=TEXT | {"description": "Reworded."}, b=TEXT)),
        (takes(["a"], a=TEXT), takes(a=TEXT)),
        (takes(a=INTEGER), takes(a=NUMBER)),
        (takes(a=TEXT), takes(a=optional(TEXT))),
        (takes(a=optional(TEXT)), takes(a={"type": ["null", "string"]})),
        (takes(a=TEXT), takes(a={"anyOf": [TEXT, takes(["b"], b=TEXT)]})),
        (takes(a=array(TEXT)), takes(a={"type": "array"})),
        (takes(), takes(a=takes(["b"], b=TEXT))),
        (with_model(takes(["a"], a=TEXT)), with_model(takes(["a"], a=TEXT), "Renamed")),
        (takes(guest=takes(["a"], a=TEXT)), with_model(takes(["a"], a=TEXT))),
        (tree(), tree(size=NUMBER)),
        (takes(a=NUMBER) | CONDITION, takes(a=NUMBER)),
    ],
)
def test_a_change_that_old_callers_survive_is_not_breaking(old, new):
    assert breaking_changes(old, new) == []

"""A Python skill's type hints, as schemas for the registry and as conversions for the runner."""

import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, Self, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from skillyard.errors import Invalid, SkillError
from skillyard.sdk.content import Content
from skillyard.sdk.jsonvalues import dumps, shorten

_MOST_PROBLEMS = 20


class Parameters:
    """The parameters of a `@skill` function, as one model."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        self.takes_context = bool(parameters) and _is_context(parameters[0])
        fields: dict[str, Any] = {}
        self._names: dict[str, str] = {}
        config = ConfigDict(extra="forbid")
        for parameter in parameters[self.takes_context :]:
            if parameter.kind is parameter.VAR_KEYWORD:
                config["extra"] = "allow"
                continue
            _check_parameter(parameter)
            # Under its own name, a parameter such as `json` or `_id` would collide with pydantic's.
            field = f"parameter_{len(fields)}"
            hint = _resolve(parameter.annotation, function)
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[field] = (Annotated[hint, Field(alias=parameter.name)], default)
            self._names[field] = parameter.name
        self.model: type[BaseModel] = create_model(function.__name__, __config__=config, **fields)

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        value = validate(self.model, arguments)
        return {name: getattr(value, field) for field, name in self._names.items()} | (
            value.model_extra or {}
        )


class Returns:
    """A skill's return hint, as a schema and as a serialiser."""

    def __init__(self, hint: Any) -> None:
        # Content is JSON already, and has no schema of its own.
        self._hint = Any if isinstance(hint, type) and issubclass(hint, Content) else hint

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        return cls(_resolve(inspect.signature(function).return_annotation, function))

    @classmethod
    def of_class(cls, skill: Any) -> Self:
        declared = getattr(skill, "output_schema", None)
        return cls.of(skill.execute) if declared is None or isinstance(declared, dict) else cls(declared)

    def schema(self) -> dict[str, Any] | None:
        return TypeAdapter(self._hint).json_schema(mode="serialization", schema_generator=_Schemas) or None

    def serialising(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, with its result (dates, dataclasses, lists of models) as the schema describes it."""
        if self._hint is Any:
            return function
        # Wrapped in a list, since TypeAdapter takes no config for a model. The config stops NaN becoming null.
        adapter: TypeAdapter[Any] = TypeAdapter(
            list[self._hint],  # type: ignore[name-defined]
            config=ConfigDict(ser_json_inf_nan="constants"),
        )

        def serialise(result: Any) -> Any:
            try:
                return adapter.dump_python([result], mode="json", by_alias=True, warnings=False)[0]
            except (ValueError, TypeError):
                return result  # The runner's own check names the part that is not JSON.

        async def awaited(*given: Any, **keywords: Any) -> Any:
            return serialise(await function(*given, **keywords))

        if inspect.iscoroutinefunction(function):
            return awaited
        return lambda *given, **keywords: serialise(function(*given, **keywords))


def input_model(skill: type) -> type[BaseModel]:
    model = getattr(skill, "input_schema", None)
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise Invalid(f"{skill.__name__}.input_schema must be a pydantic model")
    return model


def input_schema(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=_Schemas)
    schema.pop("title", None)
    return {"type": "object"} | schema


def validate(model: type[BaseModel], arguments: dict[str, Any]) -> BaseModel:
    try:
        # Validated as JSON, so that a strict model accepts a date given as text.
        return model.model_validate_json(dumps(arguments))
    except ValidationError as error:
        problems = (
            shorten(f"{'.'.join(map(str, item['loc'])) or 'arguments'}: {item['msg']}", 200)
            for item in error.errors(include_input=False, include_url=False)[:_MOST_PROBLEMS]
        )
        raise SkillError(f"Invalid arguments. {'; '.join(problems)}.") from None


def _is_context(parameter: inspect.Parameter) -> bool:
    # Matched by name, since the class is often imported only for the type checker.
    hint = getattr(parameter.annotation, "__name__", parameter.annotation)
    if isinstance(parameter.annotation, type) and not parameter.annotation.__module__.startswith(
        "skillyard."
    ):
        hint = ""
    return parameter.name == "ctx" or bool(re.fullmatch(r"(skillyard\.)?(Async)?Context", str(hint)))


def _check_parameter(parameter: inspect.Parameter) -> None:
    if _is_context(parameter):
        raise Invalid(f"the context, {parameter.name}, must be the first parameter")
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
        raise Invalid(f"the parameter {parameter.name} cannot be given by name, as a skill's arguments are")


def _resolve(annotation: Any, function: Callable[..., Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"hint": annotation}})
    return get_type_hints(holder, inspect.unwrap(function).__globals__, {}, include_extras=True)["hint"]


class _Schemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title would only repeat the field's name, in every prompt.

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        described = super().default_schema(schema)
        if "**********" in dumps(described.get("default")):
            del described["default"]  # A secret's mask, which must not be filled in as its value.
        elif isinstance(schema.get("default"), set | frozenset) and "default" in described:
            described["default"].sort(key=dumps)  # A set's order varies by run, and would change the digest.
        return described

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        return self._zoned(super().datetime_schema(schema), schema.get("tz_constraint"))

    def time_schema(self, schema: core_schema.TimeSchema) -> JsonSchemaValue:
        return self._zoned(super().time_schema(schema), schema.get("tz_constraint") or "naive")

    def _zoned(self, described: JsonSchemaValue, zone: object) -> JsonSchemaValue:
        """JSON Schema's formats demand an offset, which Python's values need not have."""
        if zone == "naive" or (zone is None and self.mode == "serialization"):
            kind = described.pop("format")
            example = "15:30:00" if kind == "time" else "2030-01-31T15:30:00"
            described["examples"] = [example]
        return described

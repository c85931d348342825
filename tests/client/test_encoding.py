import json
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePosixPath
from types import MappingProxyType
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, HttpUrl, SecretStr

from skillyard.client.encoding import encode_body
from skillyard.errors import Invalid


class Colour(Enum):
    RED = "red"


@dataclass
class Slot:
    day: date


class Booking(BaseModel):
    starts: datetime = Field(alias="from")
    token: SecretStr
    link: HttpUrl
    seats: dict[int, Colour]
    price: float


def booking(price=1.5):
    return Booking(
        **{"from": "2030-01-02T03:04:05Z"},
        token="open",
        link="https://a.test/",
        seats={1: "red"},
        price=price,
    )


def sent(value):
    return json.loads(encode_body({"arguments": {"x": value}}))["arguments"]["x"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (datetime(2030, 1, 2, 3, 4, tzinfo=UTC), "2030-01-02T03:04:00Z"),
        (timedelta(minutes=90), "PT1H30M"),
        (Decimal("0.10"), "0.10"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (PurePosixPath("a/b"), "a/b"),
        ({"b", "c", "a"}, ["a", "b", "c"]),
        ((Slot(date(2030, 1, 2)), 10**30), [{"day": "2030-01-02"}, 10**30]),
        (MappingProxyType({date(2030, 1, 2): Colour.RED}), {"2030-01-02": "red"}),
        (SecretStr("open"), "open"),
    ],
)
def test_common_python_values_take_their_usual_json_form(value, expected):
    assert sent(value) == expected


def test_a_model_is_read_back_whole_with_its_aliases_and_secrets():
    assert Booking.model_validate(sent(booking())) == booking()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([0, float("nan")], "arguments.x[1] is NaN"),
        (booking(float("inf")), "arguments.x.price is infinite"),
        ("\ud800", "arguments.x holds a lone surrogate"),
        ([date(2030, 1, 2), object()], "arguments.x[1] is of type object"),
        (b"bytes", "arguments.x is of type bytes"),
        (iter([1]), "arguments.x is of type list_iterator"),
        ({1: 2}, "arguments.x has a key of type int"),
    ],
)
def test_a_value_without_a_json_form_is_refused_with_its_place(value, message):
    with pytest.raises(Invalid, match=f"^{re.escape(message)}"):
        sent(value)


def test_a_value_that_holds_itself_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(Invalid, match="holds itself"):
        sent(cycle)

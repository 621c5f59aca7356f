"""JSON Schemas, each with values that its grammar must take."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class Colour(enum.Enum):
    RED = "red"
    ROSE = 'ro"sé'


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog", "wolf"]
    weight: float = Field(gt=0, lt=100, description="In kilograms")


class Person(BaseModel):
    name: str = Field(min_length=1, max_length=12)
    born: datetime.date | None = None
    key: uuid.UUID | None = None
    colour: Colour = Colour.RED
    home: tuple[float, float] | None = None
    scores: dict[str, int] = {}
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    children: list["Person"] = Field([], max_length=2)


CHILD = Person(name="李😀", pet=Cat(kind="cat"), scores={"": 1, "a\n": -2}, home=(1e-7, -0.5))
PARENT = Person(
    name="Ada",
    born=datetime.date(2000, 2, 29),
    key=uuid.UUID(int=7),
    colour=Colour.ROSE,
    pet=Dog(kind="wolf", weight=99.5),
    children=[CHILD, CHILD],
)
INTEGER = {"type": "integer"}


def string(**keywords):
    return {"type": "string", **keywords}


SCHEMAS = {
    "pydantic": (Person.model_json_schema(), [PARENT.model_dump(mode="json")]),
    "anything": (True, [None, -1.5e-30, 2**64 - 1, "\0\x7f\U0010ffff", [[], {"a": [{}]}]]),
    "types": ({"type": ["integer", "null", "boolean"]}, [0, None, False]),
    "optional": (
        {"properties": {"a": INTEGER, "b": INTEGER, "never": False, "c": {}}, "required": ["b"]},
        [{"b": 1}, {"a": 1, "b": 2}, {"b": 1, "c": []}],
    ),
    "others": (
        {
            "type": "object",
            "properties": {"": INTEGER, ",": INTEGER, "[": INTEGER, '"': INTEGER},
            "additionalProperties": {"type": "boolean"},
        },
        [{}, {",": 1, ",,": True, "é": False}, {"x": True}],
    ),
    "undeclared": ({"type": "object", "required": ["a"]}, [{"a": 1, "b": 2}]),
    "tuple": (
        {"type": "array", "prefixItems": [INTEGER, string(), {}], "items": False, "minItems": 1},
        [[1], [1, ""], [1, "", None]],
    ),
    "counted": (
        {"type": "array", "prefixItems": [string()], "items": INTEGER}
        | {"minItems": 3, "maxItems": 5},
        [["", 1, 2], ["", 1, 2, 3, 4]],
    ),
    "empty": ({"type": "array", "maxItems": 0}, [[]]),
    "listed": (
        {"enum": [1, 12, 1.5, True, None, "", "a\\", [], [1, {"b": 2, "a": [3]}]]},
        [1, 12, 1.5, True, None, "", "a\\", [], [1, {"b": 2, "a": [3]}]],
    ),
    "filtered": (
        {"enum": ["a", "abc", "xb", "ab", 3, 4, [1], ["a"], {"k": 1}, {}], "items": INTEGER}
        | {"maxLength": 2, "pattern": "^a", "multipleOf": 2, "required": ["k"]},
        ["a", "ab", 4, [1], {"k": 1}],
    ),
    "siblings": (
        {
            "definitions": {"a/b c": {"properties": {"a": INTEGER, "b": INTEGER}}},
            "allOf": [{"$ref": "#/definitions/a~1b%20c"}, {"properties": {"a": {"minimum": 5}}}],
            "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
        },
        [{"a": 5}, {"b": 0}, {"a": 6, "b": 0}],
    ),
    "exclusive": (
        {"oneOf": [{"const": 1}, {"enum": [True, "1"]}, {"type": "array", "items": {"$ref": "#"}}]},
        [1, True, [[1, "1"], []]],
    ),
    "lengths": (string(minLength=2, maxLength=3), ["ab", "😀\n😀"]),
    "gaps": (string(pattern="^(aa|[😀-😎]{5})+$", minLength=3, maxLength=6), ["aaaa", "😀" * 5]),
    "multiples": (INTEGER | {"multipleOf": 7, "minimum": -30}, [-28, 0, 7 * 10**18]),
    "date": (string(format="date"), ["2024-02-29", "0001-12-31"]),
    "time": (string(format="time"), ["23:59:59.5+05:30"]),
    "date-time": (string(format="date-time"), ["1999-04-30T00:00:00Z"]),
    "duration": (string(format="duration"), ["P1Y2M3DT4H5M6S", "PT5M", "P2W"]),
    "email": (string(format="email"), ["a.b+c@mail.my-example.org"]),
    "hostname": (string(format="hostname"), ["localhost", "a-1.example.org"]),
    "ipv4": (string(format="ipv4"), ["192.0.2.255"]),
    "ipv6": (string(format="ipv6"), ["::", "2001:db8::1", "1:2:3:4:5:6:7:8"]),
    "uri": (string(format="uri", minLength=1, maxLength=60), ["https://example.org:80/a%20?b=c#d"]),
    "uuid": (string(format="uuid"), [str(uuid.UUID(int=2**127))]),
}

"""Varied JSON Schemas, model-written for these tests."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD, DIGIT = {"type": "string", "maxLength": 8}, {"type": "integer", "minimum": 0, "maximum": 9}
TREE = record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]})
SCHEMAS = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 125},
    {"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 999},
    {"enum": ["red", "grün", "青", 3, None]},
    {"const": {"ok": [1, 2]}},
    {"type": "string", "minLength": 3, "maxLength": 6},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": ["string", "null"], "maxLength": 4},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    record(name=WORD, age=DIGIT),
    record(**{'a "quoted"\nkey': DIGIT, "ключ": {"enum": ["да", "нет"]}}),
    record(people={"type": "array", "items": record(name=WORD), "maxItems": 2}),
    {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "required": ["b"], "additionalProperties": False},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 0},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, trick=WORD)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
]

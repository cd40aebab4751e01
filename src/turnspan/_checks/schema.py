"""Checking a tool's arguments and result against a JSON Schema or a type."""

from functools import lru_cache
from typing import Any

_JSON_TYPES: dict[Any, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_NOTES = frozenset({"description", "title", "default", "examples", "format", "nullable", "$schema"})


def _plainly_valid(value: Any, schema: Any) -> bool:
    """A quick check that passes most valid values. False means only that the full validator must decide."""
    if type(schema) is not dict:
        return False
    kind = type(value)
    for keyword, rule in schema.items():
        if keyword in _NOTES:
            continue
        if keyword == "type":
            valid = (
                kind in _JSON_TYPES.get(rule, ())
                if type(rule) is str
                else any(kind in _JSON_TYPES.get(each, ()) for each in rule)
            )
        elif keyword == "properties":
            valid = kind is dict and all(
                _plainly_valid(value[key], rule[key]) for key in value if key in rule
            )
        elif keyword == "required":
            valid = kind is dict and type(rule) is list and all(key in value for key in rule)
        elif keyword == "additionalProperties":
            valid = kind is dict and (rule is True or value.keys() <= schema.get("properties", {}).keys())
        elif keyword == "items":
            valid = kind is list and all(_plainly_valid(item, rule) for item in value)
        elif keyword == "enum":
            valid = kind is str and value in rule
        elif keyword == "minimum":
            valid = kind not in (int, float) or value >= rule
        elif keyword == "maximum":
            valid = kind not in (int, float) or value <= rule
        elif keyword == "anyOf":
            valid = any(_plainly_valid(value, option) for option in rule)
        else:
            valid = False
        if not valid:
            return False
    return True


def schema_problem(value: Any, schema: dict[str, Any]) -> str | None:
    """What is wrong with `value`, in words that do not quote it. None if the schema is invalid."""
    try:
        if _plainly_valid(value, schema):
            return None
    except (TypeError, AttributeError):
        return None
    import jsonschema
    import referencing.exceptions

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        # An empty registry, so that a `$ref` is never fetched.
        error = next(kind(schema, registry=referencing.Registry()).iter_errors(value), None)
    except (referencing.exceptions.Unresolvable, jsonschema.exceptions.UnknownType, RecursionError):
        return None
    except Exception:
        if kind(kind.META_SCHEMA).is_valid(schema):
            raise
        return None
    if error is None:
        return None
    place = ".".join(map(str, error.absolute_path)) or "the value"
    if error.validator in ("required", "additionalProperties"):
        return error.message if not error.absolute_path else f"{place}: {error.message}"
    return f"{place} does not meet {error.validator}: {error.validator_value!r:.120}"


@lru_cache(maxsize=256)
def _adapter(annotation: Any) -> Any:
    import pydantic

    try:
        return pydantic.TypeAdapter(annotation)
    except pydantic.PydanticSchemaGenerationError:
        return pydantic.TypeAdapter(annotation, config={"arbitrary_types_allowed": True})


def result_problem(result: Any, as_json: Any, returns: Any) -> str | None:
    """What is wrong with a result. `returns` is a JSON Schema, a type such as `list[str]`, or a model."""
    if isinstance(returns, dict):
        return schema_problem(as_json, returns)
    if type(result) is returns:
        return None
    if getattr(returns, "__module__", None) == "builtins" and type(returns) is type:
        fits = isinstance(result, (int, float) if returns is float else returns)
        return None if fits else f"the result is {type(result).__name__}, not {returns.__name__}"
    import pydantic

    try:
        # Validation would drain an iterator, so only containers and models are given as they are.
        _adapter(returns).validate_python(as_json if hasattr(result, "__next__") else result)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc'])) or 'the result'}: {first['type']}"
    return None

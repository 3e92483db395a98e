"""Checks a state against a JSON Schema. It runs in a child process, since a `pattern` can take years."""

from collections.abc import Iterator
from typing import Any

from statelog_processors.core.alerting import shorten
from statelog_schemas.errors import InvalidInput
from statelog_schemas.state import pointer, values
from statelog_schemas.state.jsontext import Json


class SchemaCheck:
    """Making one raises InvalidInput for a schema that cannot run."""

    def __init__(self, schema: dict[str, Any]) -> None:
        # These are slow to import, and only the child needs them.
        import jsonschema
        from referencing import Registry

        draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            draft.check_schema(schema)
        except jsonschema.SchemaError as error:
            where = pointer.join(error.absolute_path)
            raise InvalidInput(f"this is not a JSON Schema, at {where}: {shorten(error.message)}") from None
        _check_references(schema)
        # With a registry of its own, the validator never fetches a $ref from the network.
        quick = jsonschema.validators.extend(draft, {"uniqueItems": _unique_items})  # type: ignore[no-untyped-call]
        self._validator = quick(schema, registry=Registry())

    def __call__(self, state: Any) -> tuple[str, str, Json, str] | None:
        """The first fault, if any: its path, a sentence, the value there and the keyword that it breaks."""
        if (error := next(self._validator.iter_errors(state), None)) is None:
            return None
        path = shorten(pointer.join(error.absolute_path))
        return path, shorten(error.message, 300), values.encode(error.instance), error.validator


def _check_references(schema: dict[str, Any]) -> None:
    """Follow each $ref that a state could lead to. The validator does so only when a state does."""
    from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
    from referencing import Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012, specification_with

    draft = specification_with(schema.get("$schema", ""), default=DRAFT202012)
    root = draft.create_resource(schema)
    waiting: list[tuple[Resource[Any], Any]] = [(root, REGISTRY.resolver_with_root(root))]
    seen: set[int] = set()
    while waiting:
        resource, resolver = waiting.pop()
        if type(contents := resource.contents) is not dict or id(contents) in seen:
            continue
        seen.add(id(contents))
        if type(reference := contents.get("$ref")) is str:
            try:
                found = resolver.lookup(reference)
            except Unresolvable:
                raise InvalidInput(
                    f'the $ref "{shorten(reference, 200)}" leads nowhere; it must name a part of this schema'
                ) from None
            waiting.append((Resource.from_contents(found.contents, draft), found.resolver))
        applied = {key: value for key, value in contents.items() if key not in ("$defs", "definitions")}
        for part in draft.create_resource(applied).subresources():
            if type(part.contents) is dict:
                waiting.append((part, resolver.in_subresource(part)))


def _unique_items(validator: Any, wanted: bool, instance: Any, schema: Any) -> Iterator[Exception]:
    """The library's own check compares each object with every other."""
    from jsonschema import ValidationError

    if wanted and type(instance) is list and len(set(map(_hashable, instance))) < len(instance):
        yield ValidationError(f"{instance!r} has non-unique elements")


def _hashable(value: Any) -> Any:
    """Equal where JSON Schema says so: 1 is 1.0, but not true, and the order of keys does not count."""
    if type(value) is dict:
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if type(value) is list:
        return tuple(map(_hashable, value))
    return (bool, value) if type(value) is bool else value

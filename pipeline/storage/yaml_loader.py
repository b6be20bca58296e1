"""Load a hand-edited YAML file into a pydantic model, with errors that name the line or key."""

import difflib
from typing import Any, ClassVar

import yaml
from pydantic import BaseModel, ValidationError

from pipeline.core.errors import ConfigError, StorageError
from pipeline.core.schema import format_validation_error, get_key_path
from pipeline.storage.paths import Location, translate_io_errors

_MAX_FILE_BYTES = 2**20
_MAX_NODE_COUNT = 20_000
# A long scalar counts as several nodes, which bounds the expanded text too.
_CHARACTERS_PER_NODE = 100
_NO_BREAK_SPACE_AFTER_KEY = ":\N{NO-BREAK SPACE}".encode()


class BoundedLoader(yaml.SafeLoader):
    """Rejects a document that has too many nodes once its aliases are expanded, without expanding them."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._node_count = 0
        self._expanded_sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: int) -> yaml.Node | None:
        event = self.peek_event()
        initial_count = self._node_count
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            text_length = len(event.value) if isinstance(event, yaml.ScalarEvent) else 0
            self._node_count += 1 + text_length // _CHARACTERS_PER_NODE
            self._expanded_sizes[node] = self._node_count - initial_count
        elif node in self._expanded_sizes:
            self._node_count += self._expanded_sizes[node]
        else:
            raise yaml.MarkedYAMLError(problem="an alias refers to its own parent", problem_mark=event.start_mark)
        if self._node_count > _MAX_NODE_COUNT:
            problem = f"it exceeds the limit of {_MAX_NODE_COUNT:,} values, with aliases expanded"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        return node


class _StrictLoader(BoundedLoader):
    """Rejects duplicate keys, and leaves scalars as strings for pydantic, so a site may be named `no` or `007`."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key_node, _ in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be text", problem_mark=key_node.start_mark)
            key = key_node.value
            if key in keys:
                raise yaml.MarkedYAMLError(problem=f"{key} is given twice", problem_mark=key_node.start_mark)
            keys.add(key)
        return super().construct_mapping(node, deep)


def load_yaml[T: BaseModel](path: Location, model_class: type[T]) -> T:
    """Read and validate a YAML file. A field that has an alias is accepted under that alias only.

    Raises:
        ConfigError: If the file is unreadable, larger than 1 MiB, not YAML, or invalid for `model_class`.
    """
    document = _parse_yaml(_read_limited(path), path)
    try:
        return model_class.model_validate(document or {}, by_alias=True, by_name=False)
    except ValidationError as error:
        # A misspelled key also causes a missing-key error, which is the less useful of the two.
        message = _describe_unknown_key(error, model_class) or format_validation_error(error)
        raise ConfigError(f"{path}: {message}") from None


def _read_limited(path: Location) -> bytes:
    try:
        with translate_io_errors(path, "read"), path.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
    except StorageError as error:
        # An operator typed this path, so it is not site data.
        raise ConfigError(str(error), code=error.code) from error
    if len(content) > _MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than the limit of 1 MiB")
    return content


def _parse_yaml(content: bytes, path: Location) -> Any:
    try:
        return yaml.load(content, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line_suffix = f", line {mark.line + 1}" if mark else ""
        is_at_tab = mark is not None and (mark.buffer or "")[mark.pointer : mark.pointer + 1] == "\t"
        cause = "indent with spaces, not tabs" if is_at_tab else error.problem
        if _NO_BREAK_SPACE_AFTER_KEY in content:
            cause = f"{cause}; replace the no-break space after a colon with an ordinary space"
        raise ConfigError(f"{path}{line_suffix} is not valid YAML: {cause}") from None
    except RecursionError:
        raise ConfigError(f"{path} is not valid YAML: it is nested too deeply") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not YAML text; save it as UTF-8") from None


def _describe_unknown_key(error: ValidationError, model_class: type[BaseModel]) -> str | None:
    for detail in error.errors():
        if detail["type"] == "extra_forbidden":
            *parent_keys, key = map(str, get_key_path(detail["loc"]))
            valid_keys = _list_valid_keys(model_class, parent_keys)
            nearest_key = difflib.get_close_matches(key.lower(), valid_keys, 1, cutoff=0)[0]
            return f"unknown key {'.'.join([*parent_keys, key])}; the nearest valid key is {nearest_key}"
    return None


def _list_valid_keys(model_class: type[BaseModel], key_path: list[str]) -> list[str]:
    root_schema = model_class.model_json_schema()

    def resolve_reference(schema: dict[str, Any]) -> dict[str, Any]:
        schema = schema.get("anyOf", [schema])[0]
        if "$ref" not in schema:
            return schema
        definition_name = schema["$ref"].rpartition("/")[2]
        return resolve_reference(root_schema["$defs"][definition_name])

    schema = root_schema
    for key in key_path:
        child_schema = schema.get("properties", {}).get(key) or schema.get("additionalProperties")
        schema = resolve_reference(child_schema or next(iter(schema["patternProperties"].values())))
    return list(schema["properties"])

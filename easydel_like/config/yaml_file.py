"""Safe YAML reading."""

import os
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from easydel_core.errors import UserError
from easydel_like.config.text_file import open_text

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 50
MAX_VALUES = 100_000  # with every alias expanded

TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 010 as 8, 1:30 as 90, 2024-01-02 as a date and 2e-5 as text. Users mean none of these.
INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9_]*|0x[0-9a-fA-F]+)$")
FLOAT = re.compile(
    r"[-+]?(?:(?:[0-9][0-9_]*\.[0-9_]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]{1,3}|\.(?:inf|Inf|INF))$"
    r"|\.(?:nan|NaN|NAN)$"
)
ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u3000]"
REPLACED = {TAG + name for name in ("int", "float", "timestamp", "value")}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in REPLACED]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._extent: dict[int, tuple[int, int]] = {}  # of each finished node: its values and its height

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts what aliases would expand to, without expanding them."""
        mark, is_alias, before = self.peek_event().start_mark, self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        self._check_limits(self._depth, mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._values += 1
            height = 1 + max((self._extent[id(child)][1] for child in _children(node)), default=0)
            self._extent[id(node)] = (self._values - before, height)
            _refuse_duplicates(node)
        elif id(node) in self._extent:
            self._values += self._extent[id(node)][0]
        else:
            raise _problem("an alias refers to the block that holds it. Write the values out", mark)
        self._check_limits(self._depth + self._extent[id(node)][1], mark)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError, IndexError):
            raise _problem(
                f"this is no valid {node.tag.removeprefix(TAG)}. Put it in quotes", node.start_mark
            ) from None

    def _check_limits(self, depth: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise _problem(f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten it", mark)
        if self._values > MAX_VALUES:
            raise _problem(f"over the limit of {MAX_VALUES:,} values, with aliases expanded. Use fewer", mark)


_Loader.add_implicit_resolver(TAG + "int", INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver(TAG + "float", FLOAT, list("-+0123456789."))


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _refuse_duplicates(node: yaml.Node) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else []:
        if isinstance(key, yaml.ScalarNode) and key.tag != TAG + "merge":
            if key.value in lines:
                raise _problem(f"{key.value} is already set on line {lines[key.value]}. Keep one", key.start_mark)
            lines[key.value] = key.start_mark.line + 1


def _explain(error: yaml.MarkedYAMLError, text: str, source: str) -> str:
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    message = f"{source}, line {line}: {error.problem or error.context}"
    if error.problem and error.context and error.context_mark:
        message += f" ({error.context} on line {error.context_mark.line + 1})"
    content = "".join(text.split("\n")[line - 1 : line])
    if type(error) is yaml.MarkedYAMLError:
        return message + "."
    if isinstance(error, yaml.constructor.ConstructorError):
        return message + ". Use plain keys, text, numbers and lists."
    if odd := re.search(f":{ODD_SPACE}", text):
        return f"{source}, line {_line_at(text, odd.start())} has a non-breaking or wide space. Use ordinary spaces."
    if "\t" in content:
        return message + ". YAML needs spaces, not tabs."
    if "\\" in content:
        return message + ". Put text with backslashes in single quotes."
    return message + ". Check the indentation, and put text with : or { in quotes."


def parse_yaml(text: str, source: str) -> Any:
    """Plain data only. `source` names the text in errors."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{source} is over the limit of {MAX_CHARACTERS:,} characters. Keep data in files of its own.")
    # YAML takes such a space as part of the key, which moves the key out of its block.
    if odd := re.search(rf"^ *{ODD_SPACE}[^\n:]*:(?: |$)", text, re.MULTILINE):
        line = _line_at(text, odd.start())
        raise UserError(f"{source}, line {line} is indented with a non-breaking or wide space. Use ordinary spaces.")
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise UserError(_explain(error, text, source)) from None
    except yaml.reader.ReaderError as error:
        line = _line_at(text, error.position)
        raise UserError(
            f"{source}, line {line} holds the control character {error.character:#04x}. Remove it."
        ) from None
    if len(documents) > 1:
        raise UserError(f"{source} holds {len(documents)} YAML documents. Remove the `---` lines between them.")
    return documents[0] if documents else None


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open_text(Path(path)) as reader:
        text = reader.read(MAX_CHARACTERS + 1)
    keys = parse_yaml(text.removesuffix("\x1a"), os.fspath(path))
    if not isinstance(keys, dict):
        found = "is empty" if keys is None else f"holds {keys!r:.60}"
        raise UserError(f"{os.fspath(path)} {found}. Expected lines of `key: value`.")
    return keys

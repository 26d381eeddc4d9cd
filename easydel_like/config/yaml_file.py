"""Reading YAML as plain data, within limits on size, and with errors that name the line."""

import os
import re
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml

from easydel_core.errors import UserError
from easydel_like.config.text_file import open_text

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 50
MAX_VALUES = 100_000  # with every alias expanded

TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 010 as 8, 1:30 as 90, 2024-01-02 as a date and 2e-5 as text. Users mean none of
# these, so the patterns below replace its own.
REPLACED_TAGS = {TAG + name for name in ("int", "float", "timestamp", "value")}
INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9_]*|0x[0-9a-fA-F]+)$")
FLOAT = re.compile(
    r"""
    [-+]?(?:
        (?:[0-9][0-9_]*\.[0-9_]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?  # with a point
        | [0-9]+[eE][-+]?[0-9]{1,3}                             # with only an exponent
        | \.(?:inf|Inf|INF)
    )$
    | \.(?:nan|NaN|NAN)$
    """,
    re.VERBOSE,
)
ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u3000]"
DOS_END_OF_FILE = "\x1a"


class _Refusal(yaml.MarkedYAMLError):
    """A fault that our own checks found. Its text already holds the remedy."""

    def __init__(self, text: str, mark: yaml.Mark) -> None:
        super().__init__(problem=text, problem_mark=mark)


class _Extent(NamedTuple):
    """A node's size with every alias expanded."""

    values: int
    height: int


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in REPLACED_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._extents: dict[int, _Extent] = {}  # of the finished nodes, by their id

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Reads a node, and counts what its aliases would expand to without expanding them."""
        mark = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        values_before = self._values
        self._depth += 1
        self._check_limits(self._depth, mark)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if not is_alias:
            self._values += 1
            heights = [self._extents[id(child)].height for child in _children(node)]
            height = 1 + max(heights, default=0)
            self._extents[id(node)] = _Extent(self._values - values_before, height)
            _refuse_duplicates(node)
        elif id(node) in self._extents:
            self._values += self._extents[id(node)].values
        else:
            raise _Refusal("an alias refers to the block that holds it. Write the values out", mark)
        self._check_limits(self._depth + self._extents[id(node)].height, mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError, IndexError):
            kind = node.tag.removeprefix(TAG)
            raise _Refusal(f"this is no valid {kind}. Put it in quotes", node.start_mark) from None

    def _check_limits(self, depth: int, mark: yaml.Mark) -> None:
        if depth > MAX_DEPTH:
            raise _Refusal(f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten it", mark)
        if self._values > MAX_VALUES:
            problem = f"over the limit of {MAX_VALUES:,} values, with aliases expanded. Use fewer"
            raise _Refusal(problem, mark)


_Loader.add_implicit_resolver(TAG + "int", INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver(TAG + "float", FLOAT, list("-+0123456789."))


def parse_yaml(text: str, source: str) -> Any:
    """Returns the plain data in a YAML text. `source` names the text in errors."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(
            f"{source} is over the limit of {MAX_CHARACTERS:,} characters. "
            "Keep data in files of its own."
        )
    # YAML takes such a space as part of the key, which moves the key out of its block.
    if odd := re.search(rf"^ *{ODD_SPACE}[^\n:]*:(?: |$)", text, re.MULTILINE):
        raise UserError(
            f"{source}, line {_line_at(text, odd.start())} is indented with a non-breaking or "
            "wide space. Use ordinary spaces."
        )
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise UserError(_explain(error, text, source)) from None
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{source}, line {_line_at(text, error.position)} holds the control character "
            f"{error.character:#04x}. Remove it."
        ) from None
    if len(documents) > 1:
        raise UserError(
            f"{source} holds {len(documents)} YAML documents. Remove the `---` lines between them."
        )
    return documents[0] if documents else None


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the keys and values of a YAML file."""
    with open_text(Path(path)) as reader:
        text = reader.read(MAX_CHARACTERS + 1)
    keys = parse_yaml(text.removesuffix(DOS_END_OF_FILE), os.fspath(path))
    if not isinstance(keys, dict):
        found = "is empty" if keys is None else f"holds {keys!r:.60}"
        raise UserError(f"{os.fspath(path)} {found}. Expected lines of `key: value`.")
    return keys


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    if isinstance(node, yaml.SequenceNode):
        return node.value
    return []


def _refuse_duplicates(node: yaml.Node) -> None:
    if not isinstance(node, yaml.MappingNode):
        return
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.tag == TAG + "merge":
            continue
        if key.value in lines:
            problem = f"{key.value} is already set on line {lines[key.value]}. Keep one"
            raise _Refusal(problem, key.start_mark)
        lines[key.value] = key.start_mark.line + 1


def _explain(error: yaml.MarkedYAMLError, text: str, source: str) -> str:
    """Returns the parser's complaint, with the line and the likeliest remedy."""
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    message = f"{source}, line {line}: {error.problem or error.context}"
    if error.problem and error.context and error.context_mark:
        message += f" ({error.context} on line {error.context_mark.line + 1})"
    if isinstance(error, _Refusal):
        return message + "."
    if isinstance(error, yaml.constructor.ConstructorError):
        return message + ". Use plain keys, text, numbers and lists."
    if odd := re.search(f":{ODD_SPACE}", text):
        line = _line_at(text, odd.start())
        return f"{source}, line {line} has a non-breaking or wide space. Use ordinary spaces."
    content = "".join(text.split("\n")[line - 1 : line])
    if "\t" in content:
        return message + ". YAML needs spaces, not tabs."
    if "\\" in content:
        return message + ". Put text with backslashes in single quotes."
    return message + ". Check the indentation, and put text with : or { in quotes."

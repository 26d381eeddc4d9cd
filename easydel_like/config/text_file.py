"""Text files as editors and spreadsheets save them: any Unicode encoding, any line ending, compressed or not."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from easydel_core.errors import UserError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16", codecs.BOM_UTF8: "utf-8-sig",
}  # fmt: skip
DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ": lzma.open,
}  # fmt: skip
NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Compression is known by content, since browsers unpack downloads and keep their names."""
    try:
        with path.open("rb") as raw:
            start = raw.peek(16)
            unpack = next((unpack for magic, unpack in DECOMPRESSORS.items() if re.match(magic, start)), None)
            yield unpack(raw) if unpack else raw
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. A relative path starts at {Path.cwd()}.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


class TextReader:
    """Reads with line ends made `\\n`, and refuses bytes that are not text, naming their line."""

    def __init__(self, stream: IO[str], path: Path, remedy: str) -> None:
        self.path = path
        self.line = 1
        self._stream, self._remedy = stream, remedy

    def read(self, size: int) -> str:
        return self._checked(self._stream.read, size)

    def lines(self, longest: int) -> Iterator[str]:
        while text := self._checked(self._stream.readline, longest + 1):
            if len(text) > longest:
                line = self.line - text.endswith("\n")
                raise UserError(f"{self.path}, line {line} is over the limit of {longest:,} characters. Split it.")
            yield text

    def _checked(self, read: Callable[[int], str], size: int) -> str:
        try:
            text = read(size)
        except UnicodeError:
            raise self._refusal(f"after line {self.line}") from None
        if (not text.isascii() or "\x00" in text) and (bad := NOT_TEXT.search(text)):
            line = self.line + text.count("\n", 0, bad.start())
            raise self._refusal(f"line {line}" + " (a NUL byte)" * (bad[0] == "\x00"))
        self.line += text.count("\n")
        return text

    def _refusal(self, place: str) -> UserError:
        encoding = getattr(self._stream, "encoding", "").removesuffix("-sig").upper()
        return UserError(f"{self.path}, {place}: this is not {encoding} text. Save the file as UTF-8{self._remedy}.")


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None, remedy: str = "") -> Iterator[TextReader]:
    """A byte-order mark outranks `encoding`. Others are never guessed, as a wrong guess garbles in silence."""
    with open_bytes(path) as raw:
        found = _encoding(raw.peek(64)[:64], encoding)  # type: ignore[attr-defined]
        yield TextReader(io.TextIOWrapper(raw, found, errors="surrogateescape"), path, remedy)


def _encoding(start: bytes, given: str | None) -> str:
    for mark, name in BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return name
    if given:
        return given
    # With no mark, UTF-16 still shows: every other byte of an ASCII opening is zero.
    if re.match(rb"(?:[^\0]\0){2}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){2}", start) else "utf-8"

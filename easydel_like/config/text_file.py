"""Reading text files in any Unicode encoding, with any line ending, compressed or not."""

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
from typing import IO, Any, Protocol

from easydel_core.errors import UserError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


class Readable(Protocol):
    """A `Path`, or a file in a bucket."""

    @property
    def name(self) -> str: ...

    def open(self, mode: Any) -> Any: ...


@contextlib.contextmanager
def open_bytes(path: Readable) -> Iterator[IO[bytes]]:
    """Opens a file, and decompresses it if need be.

    Compression is known by content, since browsers unpack downloads and keep their names.
    """
    try:
        with path.open("rb") as raw:
            yield _decompressed(raw)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. A relative path starts at {Path.cwd()}.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read: {reason}.") from None


def _decompressed(raw: io.BufferedReader) -> IO[bytes]:
    start = raw.peek(16)
    for magic, decompress in DECOMPRESSORS.items():
        if re.match(magic, start):
            return decompress(raw)
    return raw


class TextReader:
    """Reads text with line ends made `\\n`, and names the line of any byte that is not text."""

    def __init__(self, stream: IO[str], path: Readable, remedy: str) -> None:
        self.path = path
        self.line = 1
        self._stream = stream
        self._remedy = remedy

    def read(self, size: int) -> str:
        """Returns up to `size` characters."""
        return self._checked(self._stream.read, size)

    def lines(self, longest: int) -> Iterator[str]:
        """Yields each line, and refuses one of more than `longest` characters."""
        while text := self._checked(self._stream.readline, longest + 1):
            if len(text) > longest:
                line = self.line - text.count("\n")
                raise UserError(
                    f"{self.path}, line {line} is over the limit of {longest:,} characters. "
                    "Split it."
                )
            yield text

    def _checked(self, read: Callable[[int], str], size: int) -> str:
        try:
            text = read(size)
        except UnicodeError:
            raise self._refusal(f"after line {self.line}") from None
        if (not text.isascii() or "\x00" in text) and (bad := NOT_TEXT.search(text)):
            line = self.line + text.count("\n", 0, bad.start())
            detail = " (a NUL byte)" if bad[0] == "\x00" else ""
            raise self._refusal(f"line {line}{detail}")
        self.line += text.count("\n")
        return text

    def _refusal(self, place: str) -> UserError:
        encoding = getattr(self._stream, "encoding", "").removesuffix("-sig").upper()
        return UserError(
            f"{self.path}, {place}: this is not {encoding} text. "
            f"Save the file as UTF-8{self._remedy}."
        )


@contextlib.contextmanager
def open_text(
    path: Readable, encoding: str | None = None, remedy: str = ""
) -> Iterator[TextReader]:
    """Opens a text file.

    Args:
      path: The file.
      encoding: Its encoding, unless a byte-order mark names one. An encoding outside Unicode is
        never guessed, since a wrong guess garbles the text in silence.
      remedy: More advice, to end the refusal of bytes that are not text.
    """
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
    if re.match(rb"(?:\0[^\0]){2}", start):
        return "utf-16-be"
    return "utf-8"

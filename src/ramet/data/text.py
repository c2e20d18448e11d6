"""Opening a text file however it was saved: gzip or not, in UTF-8, UTF-16 or Windows-1252."""

import codecs
import gzip
import io
import logging
import re
from pathlib import Path
from typing import IO, TextIO, cast

log = logging.getLogger(__name__)

MAX_LINE_CHARS = 2**26

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def open_text(path: Path) -> TextIO:
    """Bytes that do not decode become lone surrogates, so that `undecodable` can name their row."""
    encoding = _encoding(path)
    errors = "replace" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(open_bytes(path), encoding, errors)


def undecodable(text: str) -> str:
    if not text.isascii() and (found := _UNDECODED.search(text)):
        return f"byte 0x{ord(found[0]) - 0xDC00:02x} is not valid text; save the file as UTF-8"
    return ""


def _encoding(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _BOMS:
        if head.startswith(mark):
            return encoding
    if head.count(0) > len(head) // 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    # One real UTF-8 character settles it. High bytes with none is how Excel saves on Windows.
    stray = False
    with io.TextIOWrapper(open_bytes(path), "utf-8", "surrogateescape") as text:
        while chunk := text.read(2**20):
            if not chunk.isascii():
                if _DECODED.search(chunk):
                    return "utf-8"
                stray = True
    if stray:
        log.warning("%s is not UTF-8, so it is read as Windows-1252.", path)
    return "cp1252" if stray else "utf-8"

"""Search over a local corpus, by SQLite's BM25."""

import re
import sqlite3
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from ramet.core.errors import InputError
from ramet.core.message import clip
from ramet.data.files import read_rows
from ramet.data.text import open_text

_TEXTS = ("text", "contents", "content", "passage", "body")
_PROSE = (".txt", ".md")
_WORDS, _PASSAGE_CHARS = 32, 1000


def corpus_search(corpus: str | Path, results: int = 3) -> Callable[[str], str]:
    """The tool `search`. `corpus` is rows with a `text` and maybe a `title`, or text files.

    Each paragraph of a text file is a passage. The index is held in memory.
    """
    index, lock = sqlite3.connect(":memory:", check_same_thread=False), threading.Lock()
    index.execute("CREATE VIRTUAL TABLE passages USING fts5(title, text, tokenize=porter)")
    passages = (tuple(map(_storable, passage)) for passage in _passages(Path(corpus).expanduser()))
    if not index.executemany("INSERT INTO passages VALUES (?, ?)", passages).rowcount:
        raise InputError(f"--corpus {corpus} holds no text")

    def search(query: str) -> str:
        """Find the passages that best match some words."""
        # Quoted, so that no word is read as one of FTS5's operators.
        words = " OR ".join(f'"{word}"' for word in re.findall(r"[^\W_]+", query)[:_WORDS])
        best = "SELECT title, text FROM passages(?) ORDER BY rank LIMIT ?"
        with lock:
            found = index.execute(best, [words, results]).fetchall() if words else []
        shown = (f"{title}: " * bool(title) + clip(text, _PASSAGE_CHARS) for title, text in found)
        return "\n\n".join(shown) or "Nothing was found."

    return search


def _passages(path: Path) -> Iterator[tuple[str, str]]:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    if prose := [file for file in files if file.suffix.lower() in _PROSE and file.is_file()]:
        for file in prose:
            with open_text(file) as text:
                paragraphs = re.split(r"\n[ \t]*\n", text.read())
            yield from ((file.stem, part.strip()) for part in paragraphs if part.strip())
        return
    for row in read_rows(str(path), (*_TEXTS, "title")):
        columns = row.value if isinstance(row.value, dict) else {"text": row.value}
        columns = {str(name).lower(): value for name, value in columns.items()}
        body = next((columns[name] for name in _TEXTS if isinstance(columns.get(name), str)), None)
        if row.problem or body is None:
            raise InputError(f"{row.origin}: {row.problem or 'a passage needs a text column'}")
        yield str(columns.get("title") or ""), body


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()

"""The viewer's one page: for its server, or as a file with a run inside, which needs no network."""

import base64
import hashlib
import json
from itertools import islice
from pathlib import Path
from typing import Any

from ramet.commands.view.shapes import Words, episode_rows, in_full
from ramet.commands.view.source import Run

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("dom", "data", "curves", "conversation", "tokens", "tree", "episodes", "changes", "app")
_STEPS_IN_A_FILE = 8


def page(data: dict[str, Any] | None = None) -> str:
    """Only its own script and style may run, whatever a model has written."""
    script = "".join((_ASSETS / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    script, style = f'"use strict";\n{script}', (_ASSETS / "style.css").read_text("utf-8")
    policy = (
        f"default-src 'none'; script-src '{_hash(script)}'; style-src '{_hash(style)}'; "
        f"img-src data:; connect-src {'none' if data else 'self'!r}; base-uri 'none'"
    )
    stored = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,"><title>ramet</title><style>{style}</style></head>\n'
        "<body><header></header><main></main><dialog></dialog>\n"
        f'<script type="application/json" id="data">{stored}</script>\n'
        f"<script>{script}</script></body></html>\n"
    )


def words_of(run: Run) -> Words:
    return Words(run.file("tokenizer.json") or run.file("model/tokenizer.json"))


def whole_page(runs: list[Run], most_episodes: int) -> tuple[str, int]:
    """With every curve, and about that many episodes. Also gives how many it holds."""
    overviews, stored, count = [], [], 0
    for run in runs:
        words, files, names = words_of(run), dict[str, Any](), _chosen(run.files())
        left, cut = most_episodes // len(runs), len(names) < len(run.files())
        # What a short file leaves of its share goes to those after it.
        for done, name in enumerate(names):
            share, rows, trees = left // (len(names) - done), list[Any](), dict[int, Any]()
            for number, tree in run.trees(name):
                if rows and len(rows) >= share:
                    cut = True
                    break
                rows += [row | {"file": name, "line": number} for row in episode_rows(tree)]
                trees[number] = in_full(tree, words)
            tasks = run.tasks(name, len(trees)) if name.startswith(("eval", "validation")) else []
            files[name] = {"rows": rows, "trees": trees, "tasks": tasks}
            left, count = left - len(rows), count + len(rows)
        overviews.append(
            run.overview() | {"files": [n for n in run.files() if n in files], "cut": cut}
        )
        stored.append(files)
    return page({"runs": overviews, "files": stored}), count


def _chosen(names: list[str]) -> list[str]:
    """Evenly spaced steps, then the first and the last evaluation, which get what those leave."""
    measured = [name for name in names if name.startswith("eval")] or [
        name for name in names if name.startswith("validation")
    ]
    others = [name for name in names if not name.startswith(("eval", "validation"))]
    spaced = islice(others, 0, None, max(1, -(-len(others) // _STEPS_IN_A_FILE)))
    after_sft = [name for name in measured if name.startswith("eval_sft")]
    return [*dict.fromkeys([*spaced, *others[-1:], *measured[:1], *after_sft, *measured[-1:]])]


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"

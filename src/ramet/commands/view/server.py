"""The viewer's server. No route leads to a file: each answers with what it read of the runs."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import lru_cache
from typing import Any

from aiohttp import web

from ramet.commands.view.page import page, words_of
from ramet.commands.view.shapes import Words, in_full
from ramet.commands.view.source import Filter, Run
from ramet.core.errors import InputError
from ramet.core.http import application, listening, refusal

USUAL_PORT = 8765
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}

_Query = Mapping[str, str]


def viewer(runs: list[Run]) -> web.Application:
    @lru_cache(maxsize=8)
    def words(run: Run, has_tokenizer: bool) -> Words:
        return words_of(run)

    def run_of(query: _Query) -> Run:
        return runs[int(query.get("run", 0))]

    def overviews(query: _Query) -> Any:
        stamp = "/".join(run.stamp() for run in runs)
        changed = stamp != query.get("stamp")
        return {"stamp": stamp, "runs": [run.overview() for run in runs] if changed else None}

    def episodes(query: _Query) -> Any:
        wanted = Filter(*(query.get(name, "") for name in ("only", "env", "outcome", "text")))
        return run_of(query).episodes(wanted, query.get("cursor", ""))

    def tree(query: _Query) -> Any:
        run = run_of(query)
        found = run.tree(query["file"], int(query["line"]))
        return in_full(found, words(run, bool(run.file("tokenizer.json"))))

    def tasks(query: _Query) -> Any:
        return run_of(query).tasks(query["file"])

    readers: dict[str, Callable[[_Query], Any]] = {
        "runs": overviews,
        "episodes": episodes,
        "tree": tree,
        "tasks": tasks,
    }

    async def api(request: web.Request) -> web.Response:
        try:
            found = await asyncio.to_thread(readers[request.match_info["name"]], request.query)
        except (InputError, LookupError, ValueError, OSError) as error:
            return refusal(404, str(error) if isinstance(error, InputError) else "there is none")
        return web.json_response(found, headers=_HEADERS)

    async def index(request: web.Request) -> web.Response:
        return web.Response(text=page(), content_type="text/html", headers=_HEADERS)

    app = application()
    app.router.add_get("/", index)
    app.router.add_get("/api/{name}", api)
    return app


async def serve(runs: list[Run], port: int | None, started: Callable[[str], None]) -> None:
    """Until it is cancelled. Without a `port`, the usual one or else any."""
    async with AsyncExitStack() as stack:
        try:
            first = USUAL_PORT if port is None else port
            address = await stack.enter_async_context(listening(viewer(runs), "127.0.0.1", first))
        except InputError:
            if port is not None:
                raise
            address = await stack.enter_async_context(listening(viewer(runs), "127.0.0.1", 0))
        started(address)
        await asyncio.Future()

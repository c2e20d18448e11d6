"""The tools of an MCP server. One connection serves every episode."""

import asyncio
import atexit
import shlex
import sys
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from ramet.core.errors import InputError, describe, require
from ramet.core.threads import Loop
from ramet.tools.tool import Tool

_START_SECONDS = 60


@cache
def mcp_tools(server: str) -> list[Tool]:
    """`server` is a URL, or a command that speaks on stdio. A command is run with no shell."""
    mcp = require("mcp", "mcp")
    connection = _Connection()
    try:
        target = server
        if not server.startswith(("http://", "https://")):
            command, *arguments = shlex.split(server)
            started = mcp.StdioServerParameters(command=command, args=arguments)
            # In a notebook, sys.stderr is no file that another program could write to.
            target = mcp.stdio_client(started, sys.__stderr__)
        listed = connection.open(mcp.Client(target))
    except Exception as error:
        connection.close()
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise InputError(f"the MCP server did not list its tools: {describe(cause)}") from error
    atexit.register(connection.close)
    return [
        Tool(t.name, t.description or "", t.input_schema, partial(connection.call, t.name))
        for t in listed
    ]


class _Connection:
    """The client must be entered and left by one task, so it lives on an event loop of its own."""

    def __init__(self) -> None:
        self._loop, self._closing = Loop(), asyncio.Event()
        self._held: Future[None] | None = None

    def open(self, client: Any) -> list[Any]:
        self._client = client
        listed: Future[list[Any]] = Future()
        self._held = self._loop.start(self._hold(listed))
        return listed.result(_START_SECONDS)

    async def call(self, name: str, /, **arguments: Any) -> str:
        pending = self._loop.start(self._client.call_tool(name, arguments))
        result = await asyncio.wrap_future(pending)
        text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
        if result.is_error:
            raise ValueError(text)
        return text

    def close(self) -> None:
        async def finish(held: Future[None]) -> None:
            self._closing.set()
            await asyncio.wait([asyncio.wrap_future(held)], timeout=5)

        if self._held:
            self._loop.start(finish(self._held)).result()
        self._loop.close()

    async def _hold(self, listed: Future[list[Any]]) -> None:
        try:
            async with self._client:
                page = await self._client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await self._client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
                listed.set_result(tools)
                await self._closing.wait()
        except Exception as error:
            if not listed.done():
                listed.set_exception(error)

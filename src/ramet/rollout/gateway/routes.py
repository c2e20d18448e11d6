"""`/v1/chat/completions` and `/v1/models`, as OpenAI serves them."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable
from typing import Any

from aiohttp import web

from ramet.core.errors import Fatal, InputError, describe
from ramet.core.http import application, refusal
from ramet.rollout.gateway.answer import Answer
from ramet.rollout.gateway.request import Request
from ramet.rollout.gateway.session import Session
from ramet.rollout.policy import ContextFull

MOST_BYTES = 2**23

Find = Callable[[str, Request], Session | None]
"""The session for the address's first part, and a request."""


def gateway(
    find: Find, model: str, token: str = "", most_bytes: int = MOST_BYTES, prefix: str = ""
) -> web.Application:
    async def models(http: web.Request) -> web.Response:
        card = {"id": model, "object": "model", "created": 0, "owned_by": "ramet"}
        return web.json_response({"object": "list", "data": [card]})

    async def complete(http: web.Request) -> web.StreamResponse:
        # A web page can send any other type here without the browser asking first.
        if http.content_type != "application/json":
            return refusal(415, "the Content-Type must be application/json")
        body = await http.read()
        try:
            request = Request.read(body)
            if not (session := find(http.match_info.get("key", ""), request)):
                return refusal(404, "that episode is over")
            head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time())}
            head |= {"model": request.model or model}
            if request.stream:
                return await _streamed(http, session, request, head)
            answers = await session.complete(request)
        except Exception as error:
            return _refusal(error)
        choices = [
            {"index": n, "message": a.message(), "finish_reason": a.finish, "logprobs": None}
            for n, a in enumerate(answers)
        ]
        whole = {"object": "chat.completion", "choices": choices, "usage": _usage(answers)}
        return web.json_response(head | whole)

    app = application(token, most_bytes)
    for version in ("/v1", ""):
        app.router.add_get(f"{prefix}{version}/models", models)
        app.router.add_post(f"{prefix}{version}/chat/completions", complete)
    return app


async def _streamed(
    http: web.Request, session: Session, request: Request, head: dict[str, Any]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    loop, news = asyncio.get_running_loop(), asyncio.Event()
    texts: dict[int, Callable[[], str]] = {}
    sent = [Answer() for _ in range(request.n)]

    def watch(number: int, text: Callable[[], str]) -> None:
        texts[number] = text
        if not news.is_set():
            loop.call_soon_threadsafe(news.set)

    async def event(data: Any) -> None:
        await response.write(f"data: {json.dumps(data)}\n\n".encode())

    async def chunk(number: int, delta: dict[str, Any], finish: str | None = None) -> None:
        # The status waits for the first token, so that a refusal can still be one.
        if not response.prepared:
            await response.prepare(http)
            for each in range(request.n):
                await chunk(each, {"role": "assistant", "content": ""})
        await event(
            head | {"choices": [{"index": number, "delta": delta, "finish_reason": finish}]}
        )

    head = head | {"object": "chat.completion.chunk"}
    work = asyncio.create_task(session.complete(request, watch))
    work.add_done_callback(lambda _: news.set())
    try:
        while await news.wait() and not work.done():
            news.clear()
            for number in list(texts):
                part, last = Answer.so_far(texts.pop(number)(), request), sent[number]
                if delta := part.message(last):
                    await chunk(number, delta)
                    last.reasoning += delta.get("reasoning_content", "")
                    last.content += delta.get("content", "")
        for number, answer in enumerate(answers := work.result()):
            if delta := answer.message(sent[number]):
                await chunk(number, delta)
            await chunk(number, {}, answer.finish)
        if request.stream_options.get("include_usage"):
            await event(head | {"choices": [], "usage": _usage(answers)})
        await response.write(b"data: [DONE]\n\n")
    except ConnectionResetError:
        pass
    except Exception as error:
        if not response.prepared:
            raise
        await event({"error": {"message": describe(error), "type": "server_error"}})
    finally:
        work.cancel()
    return response


def _refusal(error: Exception) -> web.Response:
    theirs = isinstance(error, InputError) and not isinstance(error, Fatal)
    code = "context_length_exceeded" if isinstance(error, ContextFull) else None
    return refusal(400 if theirs else 502, describe(error), code)


def _usage(answers: list[Answer]) -> dict[str, int]:
    read, drawn = answers[0].prompt_tokens, sum(answer.tokens for answer in answers)
    return {"prompt_tokens": read, "completion_tokens": drawn, "total_tokens": read + drawn}

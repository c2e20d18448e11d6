"""A client for OpenAI-compatible chat APIs. The SDK retries, with back-off and `Retry-After`."""

import asyncio
import os
import weakref
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ramet.core.errors import InputError, require
from ramet.core.message import Message
from ramet.core.sampling import Sampling


@dataclass(frozen=True)
class Reply:
    text: str
    """Reasoning that the server sent apart stands first, in `<think>`."""
    tokens: int
    cut: bool


class ApiError(Exception):
    pass


class ChatClient:
    """The key is read from the environment, and is never stored or shown."""

    def __init__(
        self,
        model: str,
        base_url: str | None = None,
        *,
        key_variable: str = "OPENAI_API_KEY",
        concurrency: int = 32,
        retries: int = 5,
        timeout: float = 600.0,
    ) -> None:
        self._sdk = require("openai", "openai")
        self.model, self.base_url = model, base_url or os.environ.get("OPENAI_BASE_URL")
        self._key = os.environ.get(key_variable, "").strip()
        if self.base_url:
            _check_url(self.base_url, key_variable)
        elif not self._key:
            raise InputError(f"set {key_variable} for OpenAI's API, or give a server's --base-url")
        self._concurrency, self._retries, self._timeout = concurrency, retries, timeout
        self._by_loop: weakref.WeakKeyDictionary[Any, tuple[Any, asyncio.Semaphore]]
        self._by_loop = weakref.WeakKeyDictionary()

    async def complete(self, messages: list[Message], params: Sampling) -> Reply:
        # OpenAI's reasoning models refuse the older name, and some other servers know only that.
        limit = "max_tokens" if self.base_url else "max_completion_tokens"
        options: dict[str, Any] = {limit: params.max_new_tokens, "seed": params.seed % 2**31}
        options |= {"temperature": params.temperature, "top_p": params.top_p}
        options |= {"stop": list(params.stop)} if params.stop else {}
        options |= {"extra_body": {"top_k": params.top_k}} if params.top_k else {}
        client, room = self._connection()
        try:
            async with room:
                response = await client.chat.completions.create(
                    model=self.model, messages=messages, **options
                )
        except self._sdk.OpenAIError as error:
            status, body = getattr(error, "status_code", None), getattr(error, "body", None)
            said = f"HTTP {status}, {body}" if status else str(error)
            cause = " ".join(said.replace(self._key or "\0", "[key]").split())[:300]
            raise ApiError(f"{self.base_url or 'OpenAI'}: {cause}") from None
        if not getattr(response, "choices", None):
            raise ApiError(f"{self.base_url or 'OpenAI'} sent no chat completion")

        choice = response.choices[0]
        text = choice.message.content or ""
        names = ("reasoning_content", "reasoning")
        thought = next(filter(None, (getattr(choice.message, name, None) for name in names)), "")
        cut = choice.finish_reason == "length" or choice.message.content is None
        if isinstance(thought, str) and thought:
            text = f"<think>{thought}" + ("" if cut and not text else f"</think>{text}")
        tokens = getattr(response.usage, "completion_tokens", None)
        # Without a count, four characters a token keeps a budget meaningful.
        return Reply(
            text, min(-(-len(text) // 4), params.max_new_tokens) if tokens is None else tokens, cut
        )

    def _connection(self) -> tuple[Any, asyncio.Semaphore]:
        """Connections belong to the event loop that opened them."""
        if (loop := asyncio.get_running_loop()) not in self._by_loop:
            client = self._sdk.AsyncOpenAI(
                base_url=self.base_url,
                api_key=self._key or "none",
                max_retries=self._retries,
                timeout=self._timeout,
            )
            self._by_loop[loop] = client, asyncio.Semaphore(self._concurrency)
        return self._by_loop[loop]


def _check_url(url: str, key_variable: str) -> None:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.username or parts.password or parts.query:
        raise InputError(f"--base-url is stored with the run, so put any key in {key_variable}")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError(f"--base-url {url}: give it whole, as http://localhost:8000/v1")

"""A policy behind a chat API. Its turns have text and no ids."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from ramet.core.message import RENDERED, Message
from ramet.core.sampling import Sampling
from ramet.core.tree import Finish, Turn, joined, replies
from ramet.engines.chat import ChatClient
from ramet.rollout.history import as_text, window
from ramet.rollout.policy import Ask, paused
from ramet.rollout.tool_prompt import as_plain_chat

CONTINUE = "Continue."


@dataclass(frozen=True)
class HostedPolicy:
    """An API cannot go on with a reply, so after a step it is asked to, in a user's turn."""

    client: ChatClient
    sampling: Sampling
    system: str | None = None
    history: int | None = None

    draws_distinct = False

    def episode(self) -> AbstractContextManager[None]:
        return nullcontext()

    async def act(self, path: list[Turn], inputs: list[Message], ask: Ask) -> Turn:
        begun = paused(path)
        earlier = list(map(joined, replies(path[: len(path) - len(begun)])))
        shown = window(earlier, begun[0].inputs if begun else inputs, self.history)
        if isinstance(first := shown[0], dict) and first["role"] == RENDERED:
            raise ValueError("the prompt is already templated, which a chat API cannot take")
        messages = as_text(shown, self.system)
        if begun:
            so_far = "".join(turn.text for turn in begun)
            messages += [_said("assistant", so_far), _said("user", CONTINUE)]

        room = self.sampling.max_new_tokens - sum(turn.tokens for turn in begun)
        params = replace(
            self.sampling,
            max_new_tokens=min(room, ask.tokens or room),
            temperature=0.0 if ask.greedy else self.sampling.temperature,
            stop=(*self.sampling.stop, *filter(None, [ask.separator])),
            seed=ask.seed,
        )
        reply = await self.client.complete(as_plain_chat(messages), params)
        text = reply.text
        finish: Finish = "length" if reply.cut else "end"
        # An API drops the string that it stopped at, and does not say which. So in steps, only a
        # final answer or an empty step ends the reply.
        if ask.separator and text.strip() and reply.tokens < room:
            step = text if reply.cut else text.partition(ask.separator)[0] + ask.separator
            text, finish = step, "pause"
        return Turn(
            inputs=[] if begun else inputs,
            message=_said("assistant", text),
            sampling=params,
            finish=finish,
            hosted_tokens=reply.tokens,
        )


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": text}

"""OpenAI's routes. What we do not implement is refused, unless it is set to do nothing."""

import base64
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import FastAPI
from pydantic import AfterValidator, Field
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError
from starlette.responses import Response, StreamingResponse

from headway.decoding.generation import Generation
from headway.errors import DataError, OptionError
from headway.server.bodies import Body, Many, Strict, Text
from headway.server.catalogue import Catalogue
from headway.server.replies import encoded, reply, reply_to_error
from headway.server.served import Served

_COMPLETION_TOKENS = 16  # OpenAI's default


def _only(*idle: Any) -> Any:
    def check(value: Any) -> Any:
        if value is not None and value not in idle:
            raise PydanticCustomError("unsupported", "This is not supported")
        return value

    return AfterValidator(check)


_Zero = Annotated[Any, _only(0), SkipJsonSchema()]
_One = Annotated[Any, _only(1), SkipJsonSchema()]
_Empty = Annotated[Any, _only([], {}, ""), SkipJsonSchema()]


class StreamOptions(Strict):
    include_usage: bool | None = None


class Writing(Body):
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    stop: Text | Many[Text] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: Text | None = Field(None, description="It has no effect on the reply, and is not kept.")
    top_k: int | None = Field(None, description="Our own: pass it in extra_body.")
    repetition_penalty: float | None = Field(None, description="Our own.")
    min_new_tokens: int | None = Field(None, description="Our own.")
    n: _One = None
    frequency_penalty: _Zero = None
    presence_penalty: _Zero = None
    logit_bias: _Empty = None

    def options(self, most: int) -> dict[str, Any]:
        if self.stream_options and not self.stream:
            raise OptionError("stream_options goes with stream.")
        names = "temperature", "top_p", "top_k", "repetition_penalty", "min_new_tokens"
        options = {name: getattr(self, name) for name in names} | {"max_new_tokens": most}
        options["seed"] = None if self.seed is None else self.seed % 2**63  # theirs may be negative
        options["stop"] = self.stop or None
        return options | ({"top_p": None, "temperature": 0} if self.top_p == 0 else {})


class Completion(Writing):
    prompt: Text | Annotated[Many[Text], Field(min_length=1)]
    best_of: _One = None
    echo: _Zero = None
    logprobs: _Empty = None
    suffix: _Empty = None


class Part(Strict):
    type: Literal["text"]
    text: Text


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | Many[Part]
    # A reply that the client sends back has these.
    refusal: _Empty = None
    annotations: _Empty = None
    audio: _Empty = None
    function_call: _Empty = None
    tool_calls: _Empty = None

    def plain(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [x.text for x in self.content]
        return {"role": self.role, "content": "\n".join(parts)}


class Chat(Writing):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=4096)]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: _Zero = None
    top_logprobs: _Zero = None
    response_format: Annotated[Any, _only({"type": "text"}), SkipJsonSchema()] = None
    store: _Zero = None
    metadata: _Empty = None
    parallel_tool_calls: _Zero = None
    tools: _Empty = None
    tool_choice: Annotated[Any, _only("none"), SkipJsonSchema()] = None


class Embeddings(Body):
    input: Text | Annotated[Many[Text], Field(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None
    user: Text | None = None


def add_routes(app: FastAPI, models: Catalogue) -> None:
    started = int(time.time())

    def card(model: Served) -> dict[str, Any]:
        usual = {"id": model.name, "object": "model", "created": started, "owned_by": "headway"}
        return usual | model.description

    @app.get("/v1/models")
    async def list_models() -> Response:
        """Each also has its tasks, labels and languages."""
        return reply({"object": "list", "data": list(map(card, models.values()))})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return reply(card(models.choose(name)))

    @app.post("/v1/completions")
    async def completions(body: Completion) -> Response:
        model = models.choose(body.model, "generate")
        prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        if body.stream and prompts[1:]:
            raise OptionError("stream takes one prompt.")
        most = body.max_tokens or min(_COMPLETION_TOKENS, model.limits.max_output_tokens)
        head = _head("cmpl", "text_completion", model)
        return await _write(model, prompts, body, most, head, lambda text, _: {"text": text})

    @app.post("/v1/chat/completions")
    async def chat_completions(body: Chat) -> Response:
        model = models.choose(body.model, "generate")
        if body.messages[-1].role == "assistant":
            raise OptionError("The last message must not be the assistant's.")
        most = body.max_completion_tokens or body.max_tokens or model.limits.max_output_tokens

        def message(text: str, is_first: bool) -> dict[str, Any]:
            said = {"role": "assistant"} if is_first else {}
            return {"delta" if body.stream else "message": said | {"content": text}}

        head = _head("chatcmpl", "chat.completion" + ".chunk" * bool(body.stream), model)
        return await _write(model, [[x.plain() for x in body.messages]], body, most, head, message)

    @app.post("/v1/embeddings")
    async def embeddings(body: Embeddings) -> Response:
        model = models.choose(body.model, "embed")
        texts, data = [body.input] if isinstance(body.input, str) else body.input, []
        for index, result in enumerate(await model.use("embed", texts, {})):
            if result.error:
                raise DataError(f"Input {index + 1} cannot be used: {result.error}.")
            vector = result.embedding
            if body.encoding_format == "base64":
                vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
            data.append({"object": "embedding", "index": index, "embedding": vector})
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], await model.count(texts, True))
        return reply({"object": "list", "data": data, "model": model.name, "usage": usage})


def _head(prefix: str, kind: str, model: Served) -> dict[str, Any]:
    name = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model.name}


def _usage(read: int, written: int) -> dict[str, int]:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


async def _write(
    model: Served,
    prompts: list[Any],
    body: Writing,
    most: int,
    head: dict[str, Any],
    holding: Callable[[str, bool], dict[str, Any]],  # a choice's text, and whether it is the first
) -> Response:
    def choice(index: int, text: str, reason: str | None, is_first: bool = True) -> dict[str, Any]:
        return {
            "index": index,
            **holding(text, is_first),
            "logprobs": None,
            "finish_reason": reason,
        }

    prompter = await model.prompter(prompts, body.options(most))
    prompter.generator.slides = False  # their replies end with the context
    if not body.stream:
        results = await model.complete(prompter)
        choices = [choice(index, x.text, x.finish_reason) for index, x in enumerate(results)]
        usage = _usage(prompter.tokens_read, sum(result.tokens for result in results))
        return reply(head | {"choices": choices, "usage": usage})

    pieces = model.pieces(prompter)
    first = await anext(pieces)  # so that a refusal can still have its own status

    async def events() -> AsyncIterator[bytes]:
        piece, is_first = first, True
        try:
            while not isinstance(piece, Generation):
                yield _event(encoded(head | {"choices": [choice(0, piece, None, is_first)]}))
                piece, is_first = await anext(pieces), False
        except Exception as error:
            yield _event(bytes(reply_to_error(error, "/v1/").body))
            return
        yield _event(encoded(head | {"choices": [choice(0, "", piece.finish_reason, is_first)]}))
        if body.stream_options and body.stream_options.include_usage:
            usage = _usage(prompter.tokens_read, piece.tokens)
            yield _event(encoded(head | {"choices": [], "usage": usage}))
        yield _event(b"[DONE]")

    return StreamingResponse(events(), 200, {"Cache-Control": "no-cache"}, "text/event-stream")


def _event(data: bytes) -> bytes:
    return b"data: %s\n\n" % data

"""A model whose calls are held to the server's limits, and share the worker's batches."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from headway.api import Model
from headway.checkpoint.folder import Bundle
from headway.checkpoint.stored import Stored
from headway.data.inputs import Inputs
from headway.decoding.generation import Generation
from headway.decoding.loop import Decoder, shared_loop
from headway.engine import Inference
from headway.errors import DataError, LimitError, ModelError, OptionError
from headway.options import (
    USE,
    DecodingOptions,
    RuntimeOptions,
    ServeOptions,
    as_path,
    refuse_unused,
)
from headway.runtime import Runtime
from headway.server.metrics import Metrics
from headway.server.worker import Batches, Decoding, Job, Seat, Worker
from headway.tasks.classify.explain import VARIANTS
from headway.tasks.writing.directions import directions
from headway.tasks.writing.prompts import Prompter
from headway.views.attention import attention_of

_QUICK_TO_COUNT = 2000  # characters
_MOST_STOPS, _LONGEST_STOP, _MOST_NEXT_TOKENS, _MOST_DRAWN = 16, 200, 100, 256


class Served(Model):
    name: str

    @classmethod
    def open(cls, model: str, options: RuntimeOptions) -> Self:
        stored = Stored(model, quiet=options.quiet)
        served = cls.of(stored, Runtime(options), as_path(model))
        served.name = stored.name
        return served

    def join(self, worker: Worker, limits: ServeOptions, metrics: Metrics) -> None:
        """All that is slow the first time is done now, before any request waits for it."""
        network, runtime, self.limits = self._bundle.network, self._runtime, limits
        self._batches = Batches(worker, metrics.batches.labels(self.name, "reading").observe)
        with Inference.without_end(network, runtime).active():
            network.head(network.pooled(self.tokenize("a")))
        if network.config.head == "vocabulary":
            count = metrics.batches.labels(self.name, "decoding").observe
            self._decoding = Decoding(worker, count, partial(Decoder, network, runtime, True))
        runtime.quiet = True  # its notes are about single requests

    @cached_property
    def description(self) -> dict[str, Any]:
        bundle, config = self._bundle, self._bundle.network.config
        ways = directions(bundle.info, config, bundle.tokenizer)
        return {
            "tasks": self.tasks,
            "labels": self.labels,
            "pairs": self.reads_pairs,
            "chat": "generate" in self.tasks and bool(bundle.tokenizer.chat_template),
            "languages": [[way.source, way.target] for way in ways],
        }

    async def use(self, name: str, items: list[Any], options: dict[str, Any]) -> list[Any]:
        """As the task's method of `Model` does for a list."""
        task, usage = self._task(name), USE[name].of(options)
        if name == "generate":
            return await self.complete(await self.prompter(items, options))
        await self.check(items, options)
        self._check_parts(name, items, options)
        if not items:
            return []
        if isinstance(usage, DecodingOptions):
            return await anext(self._write(lambda: [self._use(name, items, options)]))
        inputs = task.listed(items, usage, self._bundle.info["data"])
        for place, fault in inputs.faults.items():
            raise DataError(f"Item {place + 1} cannot be used: {fault}.")
        if "context" in options:  # each input has it by now
            usage = replace(usage, context=None)  # type: ignore[call-arg]

        def read(rows: list[tuple[str, ...]]) -> list[Any]:
            merged = Inputs.of(*map(list, zip(*rows, strict=True)))
            return list(task.predict(self._bundle, merged, usage, self._runtime))

        rows = list(zip(inputs.texts, *filter(None, [inputs.pairs]), strict=True))
        sizes = [(sum(map(len, row)) + 8) * _readings(options) for row in rows]
        return await self._read(Job((name, usage, bool(inputs.pairs)), read, rows, sizes))

    def _check_parts(self, task: str, items: list[Any], options: dict[str, Any]) -> None:
        """Python passes over a table's other columns, but here they can only be mistakes."""
        own = self._bundle.info["data"].get("columns") or {}
        names = {"classify": ["pair"], "answer": ["question", "context"]}.get(task, [])
        known = ["text", *own.get("text", []), *names, *filter(None, map(own.get, names))]
        if "context" in options:
            known = [name for name in known if name not in ("context", own.get("context"))]
        for key in {key.casefold() for item in items if isinstance(item, Mapping) for key in item}:
            if key not in map(str.casefold, known):
                listed = ", ".join(dict.fromkeys(known))
                raise OptionError(f"An input has {key[:40]!r}, and here it may have: {listed}.")

    async def complete(self, prompter: Prompter) -> list[Generation]:
        if not (usage := prompter.usage).next_tokens:
            return await anext(self._write(lambda: [list(prompter.results())]))
        refuse_unused(usage, vars(DecodingOptions()).keys() - {"prefix"}, "listing next_tokens")
        return await self._alone(lambda: list(prompter.results()))

    async def prompter(self, prompts: list[Any], options: dict[str, Any]) -> Prompter:
        self._task("generate")
        await self.check(prompts, options)
        return self._prompter(prompts, options, whole=True)

    def pieces(self, prompter: Prompter) -> AsyncIterator[str | Generation]:
        """The text as it comes, and then how it ended."""

        def stream() -> Iterator[str | Generation]:
            yield (yield from prompter.stream())

        return self._write(stream)

    async def drawn(self, text: str, pair: str | None, target: str | None) -> list[dict[str, Any]]:
        return await self._alone(
            lambda: attention_of(
                self._exact, self._runtime, text, pair, target, _MOST_DRAWN
            ).packed()
        )

    @cached_property
    def _exact(self) -> Bundle:
        """In int8, the weights are read again, but only if anyone asks for them."""
        try:
            return self._whole()
        except ModelError:  # whose message has a path
            raise ModelError("The model's files have changed. Restart the server.") from None

    async def check(self, items: list[Any], options: dict[str, Any]) -> None:
        limits, stops = self.limits, options.get("stop") or []
        stops = [stops] if isinstance(stops, str) else stops
        new = max(options.get(f"{end}_new_tokens") or 0 for end in ("min", "max"))
        for count, most, what in (
            (len(items), limits.max_inputs, "inputs"),
            (new, limits.max_output_tokens, "new tokens for an input"),
            (options.get("next_tokens") or 0, _MOST_NEXT_TOKENS, "next tokens"),
            (len(stops), _MOST_STOPS, "stop strings"),
            (max(map(len, stops), default=0), _LONGEST_STOP, "characters in a stop string"),
        ):
            if count > most:
                raise LimitError(f"A request may have at most {most:,} {what}.")

        shared = [options.get(name) or "" for name in ("prefix", "system", "context")]
        texts, most = list(_texts(items)), limits.max_input_tokens // _readings(options)
        size = len("".join(texts).encode()) + len(items) * len("".join(shared).encode())
        if size > most and await self.count(texts) + len(items) * await self.count(shared) > most:
            raise LimitError(f"This request may have at most {most:,} tokens of input.")

    async def count(self, texts: list[str], frame: bool = False) -> int:
        def tokens() -> int:
            return sum(map(len, self.tokenizer.encode(texts, frame)))

        return (
            tokens() if sum(map(len, texts)) < _QUICK_TO_COUNT else await asyncio.to_thread(tokens)
        )

    async def _read(self, job: Job) -> list[Any]:
        return await asyncio.wrap_future(self._batches.submit(job))

    async def _alone(self, work: Callable[[], Any]) -> Any:
        return (await self._read(Job(object(), lambda _: [work()], [None], [0])))[0]

    async def _write(self, work: Callable[[], Iterable[Any]]) -> AsyncIterator[Any]:
        """`work` gets a thread of its own, in which decoding goes through a seat at the worker."""
        loop, found = asyncio.get_running_loop(), asyncio.Queue[Any]()
        seat = Seat(self._decoding, self.limits)
        if request := asyncio.current_task():
            request.add_done_callback(lambda _: seat.leave())

        def hand_over(item: Any) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(found.put_nowait, item)

        def run() -> None:
            shared_loop.set(seat)
            try:
                for item in work():
                    hand_over(item)
                hand_over(None)
            except Exception as error:
                hand_over(error)

        threading.Thread(target=run, daemon=True).start()
        while (item := await found.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item


def _readings(options: dict[str, Any]) -> int:
    """How many times over each input is read."""
    return VARIANTS // 2 if options.get("explain") else 1


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    else:
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)

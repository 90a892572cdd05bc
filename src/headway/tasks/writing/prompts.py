"""What `generate` reads, and how it prompts a model, however that was trained."""

from collections.abc import Generator as Yielding
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.data.columns import Finder, remembered
from headway.data.dataset import Dataset, read_with_target
from headway.data.inputs import Inputs, inputs_of, or_as_plain_text, single, without_blank_rows
from headway.data.parallel import CHATS, KNOWN_TO_GENERATE, holds_chats, read_prompts
from headway.data.table import is_headed, is_table, read_table
from headway.data.text import Text, checked_texts
from headway.decoding.generation import Generation, Generator, check_can_generate
from headway.decoding.loop import MAX_ROWS
from headway.errors import DataError, LimitError, OptionError
from headway.options import Data, DataOptions, GenerateOptions, LabelOptions, refuse_unused
from headway.runtime import Runtime
from headway.tasks.base import Trainable
from headway.tasks.results import around_faults
from headway.text.chat import Messages, as_messages, chat_for

_CHARACTERS_A_TOKEN = 256  # a bound, so that only the end of a huge prompt is tokenized


class Generating(Trainable):
    name = "generate"
    result = Generation
    reads = frozenset({"prefix"})
    higher_is_better = dict.fromkeys(["loss", "perplexity", "bits_per_byte"], False)

    def read(
        self, data: Data, options: LabelOptions, like: dict[str, Any] | None = None
    ) -> Text | Dataset:
        data, like, table = list(data) if isinstance(data, Iterator) else data, like or {}, None
        if options.target is not None or is_table(data, options) or is_headed(data, options):
            with or_as_plain_text(data):
                table, target, aligned = read_with_target(data, options, like, KNOWN_TO_GENERATE)
            if rows := read_prompts(table, target, aligned, options, like):
                return rows
        refuse_unused(options, ["group", "prefix"], "generate on plain text")
        unit = like.get("unit") if like.get("unit") in ("line", "file") else None
        return Text(data, options, unit, like, table)

    def check_model(self, config: Config) -> None:
        check_can_generate(config)

    def inputs(self, data: Data, options: DataOptions, usage: Any, like: dict[str, Any]) -> Inputs:
        table = read_table(data, options, [*remembered(like), *CHATS])
        finder = Finder(table, None)
        column = finder.given(options.text or [], "--text") or finder.named(*CHATS)
        if not column or not holds_chats(table, column[0]):
            inputs = inputs_of(table, options, single(like), ["text", "prompt"])
            return without_blank_rows(inputs, data)
        chats, faults = table.structures(column[0]), dict(table.faults)
        for row, cell in enumerate(chats):
            try:
                chats[row] = as_messages(cell)
            except DataError as error:
                faults.setdefault(row, str(error))
        return Inputs(table, chats, None, faults, table.notes, {})

    def listed(self, items: Any, usage: Any, like: dict[str, Any]) -> Inputs:
        """Each item is a text, the messages of a chat, or a dict with those under `messages`."""
        if not isinstance(items, list | tuple):
            return Inputs.of(checked_texts(items))
        chats = {}
        for number, item in enumerate(items):
            item = item.get("messages", item) if isinstance(item, Mapping) else item
            try:
                if isinstance(item, list | tuple):
                    chats[number] = as_messages(item)
            except DataError as error:
                raise DataError(f"Item {number + 1} is not a chat: {error}.") from None
        if not chats:
            return super().listed(items, usage, like)
        texts = checked_texts(["" if n in chats or x is None else x for n, x in enumerate(items)])
        return Inputs.of([chats.get(number, text) for number, text in enumerate(texts)])

    def predict(
        self, bundle: Bundle, inputs: Inputs, usage: GenerateOptions, runtime: Runtime
    ) -> Iterator[Any]:
        prompts = [inputs.texts[row] for row in inputs.usable(inputs.faults)]
        results = Prompter(bundle, usage, runtime, prompts).results()
        return around_faults(len(inputs.texts), inputs.faults, results)


class Prompter:
    """A prompt that is too long loses its start or, with `whole`, is refused."""

    def __init__(
        self,
        bundle: Bundle,
        usage: GenerateOptions,
        runtime: Runtime,
        prompts: list[Any],
        whole: bool = False,
    ) -> None:
        check_can_generate(bundle.network.config)
        self.tokenizer, self.usage, self.runtime = bundle.tokenizer, usage, runtime
        self.prompts, self.whole, self.tokens_read = prompts, whole, 0
        chats = usage.chat or not all(isinstance(prompt, str) for prompt in prompts)
        if usage.system is not None and not chats:
            raise OptionError("--system goes with --chat.")
        self.generator = Generator(bundle, usage, runtime)
        self.context = bundle.network.config.max_len
        if chats and (end := chat_for(self.tokenizer).end_of_turn()) is not None:
            settings = self.generator.settings
            self.generator.settings = replace(
                settings, eos_token_id=(*{*settings.eos_token_id, end},)
            )
        own = bundle.info.get("prompt", {}) if bundle.info["task"] == "generate" else {}
        self.prefix = own.get("prefix", "") if usage.prefix is None else usage.prefix
        if self.prefix and chats:
            raise OptionError("--prefix has no use with chats. Pass --system.")
        if own.get("chat") and not chats:
            runtime.note("This model was trained on chats. For a reply, pass --chat.")
        self.trims = chats
        self._noted: set[str] = set()

    def stream(self) -> Yielding[str, None, Generation]:
        """Of the first prompt."""
        begun, pieces = not self.trims, self.generator.stream(self._encode(self.prompts[:1])[0])
        try:
            while not begun:
                if begun := bool(piece := next(pieces).lstrip(" ")):  # the space is the template's
                    yield piece
        except StopIteration as end:
            return end.value
        return (yield from pieces)

    def results(self) -> Iterator[Generation]:
        count = self.usage.next_tokens
        size = max(1, self.runtime.tokens_at_once // self.context) if count else MAX_ROWS
        groups = (
            self._encode(self.prompts[n : n + size]) for n in range(0, len(self.prompts), size)
        )
        if count:
            yield from (x for group in groups for x in self.generator.likeliest(group, count))
            return
        for result in self.generator.results(chain.from_iterable(groups)):
            yield replace(result, text=result.text.lstrip(" ")) if self.trims else result

    def _encode(self, prompts: list[Any]) -> list[list[int]]:
        context, reach = self.context, self.context * _CHARACTERS_A_TOKEN
        plain = [isinstance(prompt, str) and not self.usage.chat for prompt in prompts]
        ends = [
            (self.prefix + x)[-reach:] if own else "" for x, own in zip(prompts, plain, strict=True)
        ]
        rows = self.tokenizer.encode(ends, frame=True)
        rows = [
            ids if own else self._chat(x) for ids, x, own in zip(rows, prompts, plain, strict=True)
        ]
        if any(len(ids) > context for ids in rows):
            if self.whole:
                raise LimitError(
                    f"A prompt is longer than the model's context of {context:,} tokens."
                )
            self._note(
                f"A prompt is longer than the model's context: it sees the last {context} tokens."
            )
        rows = [ids[-context:] or [self.tokenizer.start_id] for ids in rows]
        self.tokens_read += sum(map(len, rows))
        return rows

    def _chat(self, prompt: str | Messages) -> list[int]:
        """The oldest turns give way where a reply would have little room."""
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system = [turn for turn in turns[:1] if turn["role"] == "system"]
        turns = turns[len(system) :]
        if self.usage.system is not None:
            system = [{"role": "system", "content": self.usage.system}]
        while turns[1:] and turns[-1]["role"] == "assistant":  # a reference, as in training data
            turns = turns[:-1]
        room = self.context - min(self.generator.settings.max_new_tokens, self.context // 4)
        while True:
            ids = chat_for(self.tokenizer).prompt(system + turns)
            asked = [place for place, turn in enumerate(turns) if place and turn["role"] == "user"]
            if len(ids) <= room or not asked or self.whole:
                return ids
            self._note("The conversation has outgrown the model's context: its start is left out.")
            turns = turns[asked[len(asked) * (len(ids) - room) // len(ids)] :]

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.runtime.note(text)

"""`train`, `load`, `check` and `Model`. Keywords are the command line's options."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Protocol, Self, overload

import torch

from headway import engine
from headway.checkpoint.card import sample_arguments
from headway.checkpoint.folder import Bundle, check_destination, save_folder
from headway.checkpoint.stored import Stored
from headway.checkpoint.weights import Filled
from headway.data.inputs import parts_of, with_blanks
from headway.data.labelled import label_key
from headway.data.output import check_not_read, check_output
from headway.data.table import InParts, is_table
from headway.decoding.generation import Generation
from headway.errors import DataError, ModelError, OptionError
from headway.nn import Packed, Transformer
from headway.nn.modes import evaluating
from headway.options import (
    USE,
    Data,
    DataOptions,
    EvalOptions,
    GenerateOptions,
    LabelOptions,
    Options,
    OutputOptions,
    RuntimeOptions,
    TrainOptions,
    as_path,
    flag,
    parted,
)
from headway.runtime import Runtime
from headway.tasks import TASKS, task_named, trainable_named
from headway.tasks.answer.predict import Answer
from headway.tasks.base import Task
from headway.tasks.classify.predict import Classification
from headway.tasks.embed import Embedding
from headway.tasks.results import ResultWriter, Unusable
from headway.tasks.tag.predict import Tagging
from headway.tasks.writing.prompts import Prompter
from headway.text.tokenizer import Tokenizer
from headway.text.windows import Windows
from headway.training.run import Run
from headway.views.attention import Attention, attention_of
from headway.views.files import check_page
from headway.views.report import Report, command_for


class _Verb[Result](Protocol):
    @overload
    def __call__(self, text: str = ..., context: str = ..., /, **options: Any) -> Result: ...
    @overload
    def __call__(self, texts: list[str], context: str = ..., /, **options: Any) -> list[Result]: ...
    @overload
    def __call__(self, *chats_or_tables: Any, **options: Any) -> Any: ...


def _gives[Result](result: type[Result]) -> Callable[[Any], _Verb[Result]]:
    """Tells editors and type checkers what a verb returns."""
    return lambda method: method


class Model:
    """A network with its tokenizer. `train` and `load` make one."""

    def __init__(
        self, bundle: Bundle, runtime: Runtime, folder: Path, read_from: Stored | None = None
    ) -> None:
        self._bundle, self._runtime, self._read_from = bundle, runtime, read_from
        self.folder = folder
        self.tokenizer: Tokenizer = bundle.tokenizer
        self._scored_weights: list[float] | None = None  # once others can change them
        engine.keep(bundle.network.to(runtime.device))

    @classmethod
    def of(cls, stored: Stored, runtime: Runtime, folder: Path, briefly: bool = False) -> Self:
        is_int8 = runtime.precision == "int8"
        if not (is_int8 or briefly):
            return cls(stored.bundle(), runtime, folder)

        def read(filled: Filled) -> Transformer:
            return stored.network(filled=filled, mapped=not is_int8)

        stored.tokenizer  # noqa: B018 (it is small, so it fails first)
        network = engine.straight_to_engine(read, stored.config, runtime)
        return cls(stored.bundle(network), runtime, folder, stored)

    @property
    def network(self) -> Transformer:
        """A plain `nn.Module`, in fp32. As it may now change, no copy of it outlasts a call."""
        if self._scored_weights is None:
            self._bundle = self._whole()
            self._scored_weights, self._read_from = self._checksums(), None
            engine.release(self._bundle.network)
        return self._bundle.network

    def _whole(self) -> Bundle:
        """Where the fp32 weights were not kept, they are read again."""
        stored = self._read_from
        network = stored and stored.network().to(self._runtime.device)
        return replace(self._bundle, network=network) if network else self._bundle

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets whole weights, since it does not get the engine."""
        return vars(self) | {"_bundle": self._whole(), "_read_from": None}

    def _has_changed(self) -> bool:
        return self._scored_weights is not None and self._checksums() != self._scored_weights

    def __repr__(self) -> str:
        return f"<headway.Model {self._bundle.info['task']} from {str(self.folder)!r}>"

    @property
    def metrics(self) -> dict[str, dict[str, Any]]:
        """The scores from training, under "validation" and "test" where there were any."""
        return self._bundle.info["metrics"]

    @property
    def labels(self) -> list[str]:
        """A classifier's or a tagger's, in the order of its logits."""
        return self._bundle.info.get("labels", [])

    @property
    def tasks(self) -> list[str]:
        """Those that it can do, its own first."""
        names = []
        for name in TASKS:
            with suppress(ModelError):
                names += [name] * self._task(name).suits(self._bundle)
        own = "embed" if "embedding" in self._bundle.info else self._bundle.info["task"]
        return sorted(names, key=lambda name: name != own)

    @property
    def sample_arguments(self) -> str:
        """What could follow the model's name in a command."""
        return sample_arguments(self._bundle.info)

    @property
    def reads_pairs(self) -> bool:
        return bool(self._bundle.info["data"].get("columns", {}).get("pair"))

    @_gives(Classification)
    def classify(self, text: Any, **options: Any) -> Any:
        """Label a text or a dict of its parts, or each of a list or frame of them."""
        for name in options.keys() - {"explain"}:
            raise OptionError(f"classify has no option {name!r}. For a pair, pass a dict.")
        return self._use("classify", text, options)

    @_gives(Generation)
    def generate(self, text: Any = "", **options: Any) -> Any:
        """Continue a text or reply to a list of messages, or do so for each of a list."""
        return self._use("generate", text, options)

    @_gives(Generation)
    def translate(self, text: Any, **options: Any) -> Any:
        """Translate a sentence or a whole document, or each of a list."""
        return self._use("translate", text, options)

    @_gives(Generation)
    def summarize(self, text: Any, **options: Any) -> Any:
        """Summarize a document, or each of a list."""
        return self._use("summarize", text, options)

    @_gives(Answer)
    def answer(self, question: Any, context: str | None = None, **options: Any) -> Any:
        """Answer a question or a dict of `question` and `context`, or each of a list."""
        return self._use("answer", question, options | {"context": context})

    @_gives(Tagging)
    def tag(self, text: Any, **options: Any) -> Any:
        """Find the entities of a text, or of each of a list."""
        return self._use("tag", text, options)

    @_gives(Embedding)
    def embed(self, text: Any, **options: Any) -> Any:
        """The vector of a text, or of each of a list."""
        return self._use("embed", text, options)

    def generate_each(self, texts: Iterable[Any], **options: Any) -> Iterator[Generation]:
        """As `generate`, giving each result as soon as it and those before it are ready."""
        return self._each("generate", texts, options)

    def stream(self, text: Any = "", **options: Any) -> Iterator[str]:
        """The continuation in pieces, which join to what `generate` gives."""
        if options.get("next_tokens"):
            raise OptionError(
                "next_tokens lists odds, so there is nothing to stream: use generate."
            )
        return self._prompter([text], options).stream()

    def _prompter(
        self, prompts: list[Any], options: dict[str, Any], whole: bool = False
    ) -> Prompter:
        usage = GenerateOptions.of(options)
        inputs = task_named("generate").listed(prompts, usage, self._bundle.info["data"])
        return Prompter(self._bundle, usage, self._runtime, inputs.texts, whole)

    def attention(self, text: str, pair: str | None = None, target: str | None = None) -> Attention:
        """Every head's weights. An encoder-decoder writes `target`, or else what it likes."""
        return attention_of(self._whole(), self._runtime, text, pair, target)

    def _use(self, task: str, text: Any, options: dict[str, Any]) -> Any:
        if not (_is_one(text) or (task == "generate" and is_chat(text))):
            return list(self._each(task, text, options))
        (result,) = self._each(task, [text], options)
        if result.error:
            raise DataError(f"There is nothing to {task}: {result.error}.")
        return result

    def _each(self, name: str, items: Any, options: dict[str, Any]) -> Iterator[Any]:
        """An item that cannot be used gets a result with only an `error`."""
        task, (usage,) = self._task(name), _parted(name, options)
        if isinstance(items, str | bytes | os.PathLike) or not isinstance(items, Iterable):
            raise DataError(f"Expected text or a list of texts, not {type(items).__name__}.")
        gaps: dict[int, str] = {}
        if isinstance(items, list | tuple) or not is_table(items, DataOptions()):
            items, gaps = with_blanks(items)
            if len(gaps) == len(items):
                return (task.result(error=fault) for fault in gaps.values())
        inputs = task.listed(items, usage, self._bundle.info["data"])
        inputs.faults |= gaps
        found = task.predict(self._bundle, inputs, usage, self._runtime)
        return (task.result(error=x.error) if isinstance(x, Unusable) else x for x in found)

    def predict(self, task: str, data: Data, **options: Any) -> list[Any]:
        """Do `task` for each row of a file or table, as `--input` does, and write any `output`."""
        return list(self.predict_each(task, data, **options))

    def predict_each(self, task: str, data: Data, **options: Any) -> Iterator[Any]:
        """As `predict`, giving results as they come. A row that cannot be used has an `error`."""
        doing = self._task(task)
        reading, output, usage = _parted(task, options, DataOptions, OutputOptions)
        doing.check_reading(reading)
        check_output(output, [data, options.get("context_file")])
        usage = doing.with_files_read(usage, reading)
        parts = InParts(data) if isinstance(data, str | os.PathLike) else None
        writer, noted = ResultWriter(output, spill=bool(parts)) if output.output else None, set()
        while True:
            inputs = doing.inputs(parts or data, reading, usage, self._bundle.info["data"])
            for line in (line for line in inputs.notes if line not in noted):
                self._runtime.note(line)
                noted.add(line)
            if writer:
                writer.expect(inputs.table)
            results = doing.predict(self._bundle, inputs, usage, self._runtime)
            for row, result in zip(inputs.table.rows, results, strict=True):
                if writer:
                    writer.add(row, result)
                yield result
            if not (parts and parts.has_more()):
                break
        if writer:
            self._runtime.note(writer.finish(inputs.table))

    def evaluate(self, task: str, data: Data, **options: Any) -> dict[str, Any]:
        """The scores that `headway eval --json` prints."""
        doing = self._task(task)
        reading, output, usage = _parted(task, options, LabelOptions, EvalOptions)
        doing.check_reading(reading)
        read = [data, reading.target if os.path.isfile(as_path(reading.target or "")) else None]  # noqa: PTH113
        check_output(output, read)
        if output.report is not None:
            check_page(output.report, [".html", ".htm"], output.overwrite, "--report")
            check_not_read(as_path(output.report), read, "--report")
        with (runtime := copy(self._runtime)).active(), evaluating(self._bundle.network):
            scored = doing.evaluate(self._bundle, data, reading, usage, output, runtime)
        scores = scored.scores
        key = "arithmetic" if "precision" in scores else "precision"  # for entities, it is a score
        scores[key] = runtime.latest_arithmetic
        if output.report is not None and scored.findings:
            given = reading.given() | usage.given() | {"report": output.report}
            if self._runtime.precision != "auto":
                given["precision"] = self._runtime.precision
            command = command_for(["eval", task, str(self.folder)], data, given)
            name = self.folder.name or str(self.folder)
            Report(name, task, command, {"model": scores}, scored.data, scored.findings).write(
                as_path(output.report)
            )
            self._runtime.note(f"Report: {output.report}")
        return scores

    def tokenize(self, texts: str | Mapping[str, str] | Iterable[Any]) -> Packed:
        """Input for `network`: a sequence for each text, or for each dict of `text` and `pair`."""
        firsts, seconds = parts_of([texts] if _is_one(texts) else texts, None)
        if not firsts:
            raise OptionError("There is nothing to tokenize: the list is empty.")
        config = self._bundle.network.config
        rows = Windows(self.tokenizer, sys.maxsize, bool(seconds)).cut(firsts, seconds)
        tokens = Packed.of([ids for ((ids, _),) in rows])
        if config.head != "vocabulary" and (longest := tokens.layout.longest) > config.max_len:
            raise OptionError(
                f"A text has {longest:,} tokens, and the network reads {config.max_len:,} at once. "
                "Shorten it, or use `train` and `classify`, which read long texts in windows."
            )
        places = torch.tensor([second for ((_, second),) in rows])[tokens.layout.rows]
        return replace(tokens, segments=(tokens.positions >= places).long()).to(
            self._runtime.device
        )

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a model folder, as after a training loop of your own."""
        check_destination(path := as_path(folder), overwrite)
        info = self._bundle.info
        if self._has_changed():  # the stored scores are of other weights
            info = info | {"metrics": {}, "outcome": "changed by hand"}
            info.pop("thresholds", None)
        save_folder(replace(self._whole(), info=info), path)
        if self._read_from and self._read_from.location == str(path.resolve()):
            self._read_from = Stored(path)
            self._read_from.check_unchanged()

    def _task(self, name: str) -> Task:
        """If this model can do it."""
        (task := task_named(name)).check_model(self._bundle.network.config)
        if self._bundle.info.get("outcome") == "untrained" and not self._has_changed():
            raise ModelError(
                "This model's head is new, so its answers would be random. Train it first."
            )
        return task

    def _checksums(self) -> list[float]:
        return [weight.detach().sum().item() for weight in self._bundle.network.parameters()]


def _parted(task: str, options: dict[str, Any], *groups: type[Options]) -> list[Any]:
    """The options of these groups, and then the task's own."""
    own = {declared.name for group in (*groups, USE[task]) for declared in fields(group)}
    others = {declared.name for group in USE.values() for declared in fields(group)}
    for name in sorted(options.keys() & others - own):
        raise OptionError(f"{flag(name)} has no use in {task}.")
    return parted(options, *groups, USE[task])


def _is_one(text: object) -> bool:
    if isinstance(text, Mapping):  # a dict of lists is a table
        return any(isinstance(value, str) for value in text.values())
    return isinstance(text, str)


def is_chat(text: object) -> bool:
    if isinstance(text, Mapping):
        return "messages" in text
    first = text[0] if isinstance(text, list | tuple) and text else None
    return isinstance(first, Mapping) and bool(first.keys() & {"role", "from"})


def load(
    model: str | os.PathLike[str],
    task: str | None = None,
    *,
    labels: Sequence[str] | None = None,
    kind: str | None = None,
    **options: Any,
) -> Model:
    """Open a folder or a hub model. `labels` or `kind` gives it a new head to train."""
    if task is not None:
        task_named(task)
    runtime = Runtime(RuntimeOptions.of(options))
    stored, folder = Stored(model, quiet=runtime.quiet), as_path(model)
    if labels is None and kind is None:
        if task is not None:  # before any weights are downloaded
            task_named(task).check_model(stored.config)
        return Model.of(stored, runtime, folder)

    if task not in (None, "classify"):
        raise OptionError('labels and kind go with task="classify".')
    kind = LabelOptions.of({"kind": kind}).kind or "single"
    names = ["value"] if kind == "number" and not labels else _label_names(labels, kind)
    config = stored.with_head("labels", len(names), kind)
    if config == stored.config and names == stored.info["labels"]:
        return Model.of(stored, runtime, folder)
    info = {"task": "classify", "base": stored.name, "labels": names, "metrics": {}, "data": {}}
    bundle = stored.bundle(stored.network(config, new_head=True))
    bundle.info, bundle.history = info | {"outcome": "untrained"}, []
    return Model(bundle, runtime, folder)


def load_briefly(model: str, task: str, options: dict[str, Any]) -> Model:
    """As `load`, and sooner, for one command. The model's files must stay as they are meanwhile."""
    doing, runtime = task_named(task), Runtime(RuntimeOptions.of(options))
    doing.check_model((stored := Stored(model, quiet=runtime.quiet)).config)
    return Model.of(stored, runtime, as_path(model), briefly=True)


def _label_names(labels: object, kind: str) -> list[str]:
    is_list = isinstance(labels, Iterable) and not isinstance(labels, str)
    names = [str(label) for label in labels] if is_list else []  # type: ignore[attr-defined]
    least = 2 if kind == "single" else 1
    if len(set(map(label_key, names))) < max(least, len(names)) or (kind == "number" and names[1:]):
        raise OptionError(f"labels must be a list of {least} or more different names.")
    return names


def check(task: str, data: Data, **options: Any) -> dict[str, Any]:
    """How `train` would read `data`: what `headway check --json` prints."""
    reading, _ = parted(options, LabelOptions, RuntimeOptions)
    task_named(task).check_reading(reading)
    source = task_named(task).read(data, reading)
    report = source.report() | {"notes": source.notes}
    try:
        task_named(task).check_data(source)
    except DataError as error:
        report["problem"] = str(error)
    return report


def train(task: str, data: Data, **options: Any) -> Model:
    """Train a model on `data`, score it, and save it to the folder `out`."""
    return train_since(time.monotonic(), task, data, TrainOptions.of(options))


def train_since(started: float, task: str, data: Data, options: TrainOptions) -> Model:
    """As `train`, with `minutes` counted from an earlier reading of `time.monotonic()`."""
    run = Run(trainable_named(task), data, options, started)
    bundle, run.runtime.has_deadline = run.execute(), False
    return Model(bundle, run.runtime, run.out)

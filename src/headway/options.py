"""Every option, declared once. The command line and the Python keywords derive from these."""

import difflib
import numbers
import os
import re
from collections.abc import Iterable
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from headway.errors import OptionError

Data = str | os.PathLike[str] | Iterable[Any]  # a file, a folder, texts, or a table in memory
Column = str | int  # a name, or a position from 1


def option(help: str, default: Any = None, **limits: float) -> Any:
    """`None` means that Headway chooses. Limits are `least`, `above`, `most` and `below`."""
    return field(default=default, metadata={"help": help, **limits})


def as_path(name: object) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise OptionError(f"Expected a path, not {type(name).__name__}.")
    if len(text := os.fspath(name)) > 4096 or "\0" in text or re.search(r"[^/\\]{240}", text):
        raise OptionError(f"{text[:30]!r}... is not a path. To pass text itself, put it in a list.")
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's form fails on a name like ~notes)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kind_of(declared: Field[Any]) -> Any:
    """The option's type, or the first of them."""
    return (*get_args(declared.type), declared.type)[0]


@dataclass(frozen=True, kw_only=True)
class Options:
    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        _refuse_unknown(given, [declared.name for declared in fields(cls)])
        return cls(**{name: value for name, value in given.items() if value is not None})

    def given(self) -> dict[str, Any]:
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in values if value is not each.default}

    def __post_init__(self) -> None:
        for declared in fields(self):
            if (value := getattr(self, declared.name)) is not None:
                object.__setattr__(self, declared.name, _checked(declared, value))


def parted(given: dict[str, Any], *groups: type[Options]) -> list[Any]:
    """Keywords shared out among groups of options. One that no group has is refused."""
    names = [[declared.name for declared in fields(group)] for group in groups]
    _refuse_unknown(given, list(dict.fromkeys(name for group in names for name in group)))
    return [
        group.of({name: given[name] for name in own if name in given})
        for group, own in zip(groups, names, strict=True)
    ]


def refuse_unused(options: Options, names: Iterable[str], task: str) -> None:
    for name in sorted(options.given().keys() & names):
        raise OptionError(f"{flag(name)} has no use in {task}.")


def _refuse_unknown(given: dict[str, Any], names: list[str]) -> None:
    for name in given.keys() - names:
        close = difflib.get_close_matches(name, names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(names)}."
        raise OptionError(f"There is no option {name!r} here. {hint}")


_LIMITS = {
    "least": ("at least", float.__ge__),
    "above": ("above", float.__gt__),
    "most": ("at most", float.__le__),
    "below": ("below", float.__lt__),
}


def _checked(declared: Field[Any], value: Any) -> Any:
    def require(holds: bool, wanted: str) -> None:
        if not holds:
            raise OptionError(f"{flag(declared.name)} must be {wanted}, not {value!r}.")

    kind = kind_of(declared)
    if get_origin(kind) is Literal:
        require(value in get_args(kind), "one of " + ", ".join(get_args(kind)))
    elif get_origin(kind) is list:
        texts = list(value) if isinstance(value, list | tuple) else [value]
        if declared.name == "text":
            texts = [str(text) if type(text) is int else text for text in texts]
        require(all(isinstance(text, str) and text for text in texts), "text that is not empty")
        return texts
    elif kind in (int, float):
        wanted = numbers.Integral if kind is int else numbers.Real
        is_number = isinstance(value, wanted) and not isinstance(value, bool)
        require(is_number and abs(value) < 1e300, "a whole number" if kind is int else "a number")
        for name, (words, compare) in _LIMITS.items():
            if (limit := declared.metadata.get(name)) is not None:
                require(compare(float(value), float(limit)), f"{words} {limit:,}")
        return kind(value)
    elif kind is bool:
        require(isinstance(value, bool), "True or False")
    elif isinstance(value, os.PathLike):
        return os.fspath(value)
    elif declared.type == Column | None and type(value) is int:
        return str(value)
    elif declared.type != Data | None:
        require(isinstance(value, str), "text")
        if declared.name in ("prefix", "system", "context"):  # others may be names of files
            require(not re.search("[\ud800-\udfff]", value), "valid Unicode")
    return value


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(Options):
    """Hardware"""

    device: str | None = option(
        "cpu, cuda, cuda:N or mps. auto takes CUDA, then MPS, then the CPU."
    )
    threads: int | None = option("CPU threads. By default, one a core.", least=1, most=1024)
    precision: Literal["auto", "fp32", "bf16", "int8"] | None = option(
        "auto multiplies in bf16 where the hardware has it. int8 is for inference on the CPU."
    )
    quiet: bool = option("Print no progress or notes.", False)


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """Data"""

    text: list[str] | None = option("The input column, by name or position. Several are joined.")
    pair: Column | None = option("The column of a pair's second text.")
    context_column: Column | None = option("For answer, the column of each question's context.")
    unit: Literal["line", "file"] | None = option("What one example of a text file is.")
    encoding: str | None = option("The files' encoding. By default it is detected.")
    format: Literal["text", "csv", "tsv", "json", "jsonl", "parquet", "xlsx"] | None = option(
        "How to read the file, whatever its extension."
    )
    sheet: Column | None = option("The sheet of a workbook, by name or position.")
    no_header: bool = option("The first row is data.", False)


@dataclass(frozen=True, kw_only=True)
class LabelOptions(DataOptions):
    """Data"""

    target: Column | None = option("The right answers: a column, or a file with one on each line.")
    kind: Literal["single", "multi", "number"] | None = option(
        "One label a row, several, or a number. By default, as the answers look."
    )
    label_separator: str | None = option("What stands between several labels. By default, |.")
    group: Column | None = option("A column whose equal values stay on one side of the split.")
    source_lang: str | None = option("For translate, the language of the input, such as en.")
    target_lang: str | None = option("For translate, the language to write, such as de.")


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    """Output"""

    output: str | None = option("Write the input's rows and the results to this table.")
    overwrite: bool = option("Replace an existing --output.", False)
    raw_cells: bool = option("In CSV and TSV, put no apostrophe before formula-like text.", False)


@dataclass(frozen=True, kw_only=True)
class EvalOptions(OutputOptions):
    """Output"""

    report: str | None = option("Write scores, charts and mistakes to this HTML file.")
    overwrite: bool = option("Replace an existing --output or --report.", False)


@dataclass(frozen=True, kw_only=True)
class ScratchOptions(Options):
    """From scratch (by default, sized to the data and the budget)"""

    style: Literal["modern", "classic"] | None = option("classic is the design of 2017.")
    tokenizer: Literal["bpe", "char", "word"] | None = option("How text is cut into tokens.")
    vocab_size: int | None = option("The most tokens in the vocabulary.", least=8, most=1 << 18)
    layers: int | None = option("Number of layers.", least=1, most=256)
    width: int | None = option("Size of each token's vector.", least=1, most=16384)
    heads: int | None = option("Attention heads. They must divide the width.", least=1, most=256)
    ffn: int | None = option("Width inside the feed-forward network.", least=1, most=65536)
    context_length: int | None = option("Tokens that the model sees at once.", least=2, most=32768)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """Training"""

    base: str | None = option("What to start from: a hub name, a model folder, or scratch.")
    out: str | None = option("The model folder. By default, <data stem>-<task>.")
    overwrite: bool = option("Replace an existing model, once the new one is whole.", False)
    resume: bool = option("Go on from the last checkpoint, with its options.", False)
    valid: Data | None = option("Validation data. By default it is held out from DATA.")
    valid_fraction: float | None = option("Share held out; 0 trains on all.", least=0, below=1)
    valid_target: Column | None = option("As --target, for --valid.")
    test: Data | None = option("Data to score once, at the end.")
    test_target: Column | None = option("As --target, for --test.")
    epochs: float | None = option("Budget, in passes over the data.", above=0, most=1_000_000)
    steps: int | None = option("Budget, in optimizer steps.", least=1)
    minutes: float | None = option("Budget for the whole command.", above=0, most=1_000_000)
    batch_size: int | None = option("Examples in an optimizer step.", least=1, most=1 << 20)
    optimizer: Literal["auto", "adam", "adamw", "muon"] | None = option(
        "auto is AdamW for a pretrained model, and Muon from scratch."
    )
    lr: float | None = option("Adam's peak rate. Muon's scales with it.", above=0)
    warmup: float | None = option("Warm-up steps or, below 1, a share of the run.", least=0)
    weight_decay: float | None = option(
        "Each step shrinks weights by this times the rate.", least=0
    )
    dropout: float | None = option("Dropout rate.", least=0, below=1)
    freeze: int | None = option("Freeze the embeddings and N layers; 0 trains all.", least=0)
    lora: int | None = option("Train only adapters of this rank, and the head.", least=1, most=1024)
    shard: bool = option("Under torchrun, split the model's state among the processes.", False)
    checkpoint_activations: bool = option("Compute layers twice, to spare memory.", False)
    seed: int | None = option("Seeds the split, weights and order.", least=0, below=1 << 63)
    eval_every: int | None = option("Steps between validations.", least=1)
    save_every: int | None = option("Steps between checkpoints. By default, a minute's.", least=1)
    log_every: int | None = option("Steps between lines of the log.", least=1)
    tensorboard: str | None = option("Also write the log to this folder, for TensorBoard.")
    patience: int | None = option("Stop after this many validations bring no gain.", least=1)
    best_by: str | None = option("The validation metric that picks the model to keep.")
    prefix: str | None = option("Text before each input. The model remembers it.")


@dataclass(frozen=True, kw_only=True)
class DecodingOptions(Options):
    """Decoding (by default, as the model folder says)"""

    max_new_tokens: int | None = option("Stop after this many tokens.", least=1, most=1_000_000)
    min_new_tokens: int | None = option("Do not end before this many.", least=0, most=1_000_000)
    temperature: float | None = option("Higher is more random; 0 is greedy.", least=0)
    top_k: int | None = option("Sample from the k likeliest; 0 is all.", least=0, most=1 << 30)
    top_p: float | None = option("Sample from the likeliest that add up to p.", above=0, most=1)
    repetition_penalty: float | None = option(
        "Above 1, discourage tokens already seen.", least=0.01, most=100
    )
    stop: list[str] | None = option("End before this text. May be given several times.")
    seed: int | None = option("Makes sampling repeatable.", least=0, below=1 << 63)
    beams: int | None = option("Search with this many candidates at once.", least=1, most=64)
    length_penalty: float | None = option("Higher favours longer beams.", least=-10, most=10)
    no_repeat_ngram: int | None = option("No run of N tokens may repeat; 0 allows it.", least=0)
    n_best: int | None = option("Also list the N best of the beams.", least=1, most=64)
    prefix: str | None = option("Text before each input, in place of the model's own.")


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(DecodingOptions):
    """Decoding (by default, as the model folder says)"""

    next_tokens: int | None = option("List the N likeliest next tokens instead.", least=1)
    chat: bool = option("Reply as in a conversation, by the model's chat template.", False)
    system: str | None = option("With --chat, the instructions that come first.")


@dataclass(frozen=True, kw_only=True)
class TranslateOptions(DecodingOptions):
    """Decoding (by default, as the model folder says)"""

    source_lang: str | None = option("The language of the input, for a model that knows several.")
    target_lang: str | None = option("The language to write, for a model that knows several.")
    no_split: bool = option("Pass each input whole, not sentence by sentence.", False)


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions(Options):
    """Classifying"""

    explain: bool = option("Also show how much each word drove the result.", False)


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(Options):
    """Answering"""

    context: str | None = option("The text in which to find every answer.")
    context_file: str | None = option("A file with that text.")
    max_answer_tokens: int | None = option("The longest answer. By default, 30.", least=1, most=512)
    no_answer_threshold: float | None = option(
        "No answer is given if that outscores the best one by more than this, in logits."
    )
    n_best: int | None = option("Also list the N best answers.", least=1, most=100)


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(Options):
    """Embedding"""

    prefix: str | None = option("Text before each input, such as 'query: ' for E5.")


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    """Serving"""

    host: str = option("The address to listen on. Any but loopback needs a key.", "127.0.0.1")
    port: int = option("The port; 0 takes a free one.", 8000, least=0, most=65535)
    api_key_file: str | None = option("A file with the key. By default, HEADWAY_API_KEY has any.")
    max_body: int = option("The most bytes in a request.", 2_000_000, least=1)
    max_inputs: int = option("The most inputs in a request.", 1024, least=1)
    max_input_tokens: int = option("The most tokens read for a request.", 100_000, least=1)
    max_output_tokens: int = option("The most new tokens asked for an input.", 2048, least=1)
    max_requests: int = option("The most requests running or waiting.", 128, least=1, most=4096)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(RuntimeOptions, ScratchOptions, RunOptions, LabelOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision == "int8":
            raise OptionError("--precision int8 is for using a model. Leave it out to train one.")


# What each task takes when it is used or scored.
USE: dict[str, type[Options]] = {
    "classify": ClassifyOptions,
    "generate": GenerateOptions,
    "translate": TranslateOptions,
    "summarize": DecodingOptions,
    "answer": AnswerOptions,
    "tag": Options,
    "embed": EmbedOptions,
}

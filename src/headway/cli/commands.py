"""The commands: thin doors onto `headway.api`, which each imports only once it is needed."""

import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

import headway
from headway.cli import STARTED, show
from headway.cli.flags import pick, with_flags
from headway.data.cells import json_text
from headway.errors import DataError, OptionError
from headway.options import (
    USE,
    ClassifyOptions,
    DataOptions,
    DecodingOptions,
    EvalOptions,
    GenerateOptions,
    LabelOptions,
    OutputOptions,
    RunOptions,
    RuntimeOptions,
    ScratchOptions,
    ServeOptions,
    TrainOptions,
    flag,
)

app = typer.Typer(
    help="From a data file to a trained, scored transformer. Start with `headway demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

TaskName = Annotated[str, typer.Argument(metavar="TASK", help=f"One of {', '.join(USE)}.")]
DataPath = Annotated[
    str,
    typer.Argument(metavar="DATA", help="A table, a text file or a folder; - is standard input."),
]
ModelPath = Annotated[str, typer.Argument(metavar="MODEL", help="A model folder or a hub name.")]
Texts = Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", show_default=False)]
Input = Annotated[
    str | None, typer.Option(metavar="FILE", help="A table, or a text a line; - is standard input.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]


_FEW_CHARACTERS, _AUTO = 2000, (None, "auto")
_SCORED_WITH = USE["translate"], USE["answer"]  # between them, all that any task is scored with


def _print_version(asked: bool) -> None:
    if asked:
        print(f"headway {headway.__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


@app.command()
@with_flags(RunOptions, ScratchOptions, LabelOptions, RuntimeOptions)
def train(task: TaskName, data: DataPath, as_json: AsJson = False, **options: Any) -> None:
    """Train a model on DATA, score it and save it."""
    checked = TrainOptions.of(options)
    from headway.api import train_since
    from headway.team import place_in_job

    model = train_since(STARTED, task, data, checked)
    if place_in_job()[0]:  # the first process speaks for all
        return
    if as_json:
        print(json_text({"out": str(model.folder), **model.metrics}))
        return
    if model.metrics:
        print("\n\n".join(show.scores(scores, split) for split, scores in model.metrics.items()))
    if not checked.quiet:
        folder = shlex.quote(str(model.folder))
        print(f"Try: headway {task} {folder} {model.sample_arguments}", file=sys.stderr)


@app.command()
@with_flags(LabelOptions, RuntimeOptions)
def check(task: TaskName, data: DataPath, as_json: AsJson = False, **options: Any) -> None:
    """Show how DATA would be read. Trains nothing."""
    report = headway.check(task, data, **pick(LabelOptions, options))
    if as_json:
        print(json_text(report))
        return
    notes = report.pop("notes")
    print(show.check(report))
    for line in [] if options["quiet"] else notes:
        print(show.visible(line), file=sys.stderr)


def _load(
    model: str,
    task: str,
    options: dict[str, Any],
    typed: list[str] | None = None,
    only_reads: bool = False,  # those texts, once
) -> Any:
    runtime = pick(RuntimeOptions, options)
    if typed:  # so few do not repay huge pages, which a virtual machine can take a second to supply
        os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
        is_brief = only_reads and sum(map(len, typed)) < _FEW_CHARACTERS
        if is_brief and runtime.get("precision") in _AUTO:
            runtime["precision"] = "fp32"  # which is done before bf16 would be ready
    from headway.api import load_briefly

    return load_briefly(model, task, runtime)


def _source(
    texts: list[str] | None, input: str | None, reading: dict[str, Any], reads_a_file: bool = False
) -> Any:
    if texts and input:
        raise OptionError("Pass TEXT or --input, not both.")
    if not input and reading and not (reading.keys() == {"encoding"} and reads_a_file):
        raise OptionError(f"{flag(min(reading))} says how to read --input, which was not given.")
    if file := next(filter(os.path.isfile, texts or []), None):
        hint = f"{file} is taken as text. To read the file, pass --input {shlex.quote(file)}."
        print(show.visible(hint), file=sys.stderr)
    return input or texts


@app.command()
@with_flags(ClassifyOptions, OutputOptions, DataOptions, RuntimeOptions)
def classify(
    model: ModelPath,
    texts: Texts = None,
    input: Input = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Label each TEXT. With TEXT, --pair is the second text itself."""
    reading, output = pick(DataOptions, options), pick(OutputOptions, options)
    pair = reading.pop("pair", None) if texts else None
    if not (data := _source(texts, input, reading)):
        raise OptionError("Pass TEXT to classify, or --input FILE.")
    usage = pick(ClassifyOptions, options)
    loaded = _load(model, "classify", options, texts, only_reads=not usage)
    if texts and loaded.reads_pairs and pair is None:
        if len(texts) != 2:
            raise OptionError('This model reads pairs: pass "TEXT" --pair "OTHER TEXT".')
        texts, pair = texts[:1], texts[1]
    if texts and pair is not None:
        data, reading = (
            [{"text": text, "pair": pair} for text in texts],
            {"text": "text", "pair": "pair"},
        )
    results = loaded.predict_each("classify", data, **reading, **output, **usage)
    _print(results, "classify", as_json, output)


def _print(
    results: Iterable[Any],
    task: str,
    as_json: bool,
    output: dict[str, Any],
    prompts: Sequence[str] = (),
) -> None:
    from headway.tasks.results import fields_of

    usable, fault = False, None
    for row, fields in enumerate(map(fields_of, results)):
        usable, fault = usable or "error" not in fields, fault or fields.get("error")
        try:
            if as_json:
                print(json_text(fields))
            elif "output" not in output:
                if prompts:
                    typer.secho(prompts[row], bold=True, nl="next_tokens" in fields)
                print(show.result(task, fields))
        except BrokenPipeError:
            if "output" not in output:
                raise
            show.discard_output()  # the file is still wanted
    if not usable:
        raise DataError(f"No input could be used: {fault}.")


@app.command()
@with_flags(GenerateOptions, OutputOptions, DataOptions, RuntimeOptions)
def generate(
    model: ModelPath,
    texts: Texts = None,
    input: Input = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Continue each TEXT. With none, write from the start, or with --chat converse."""
    reading, output = pick(DataOptions, options), pick(OutputOptions, options)
    data, decoding = _source(texts, input, reading) or [""], pick(GenerateOptions, options)
    loaded = _load(model, "generate", options, texts)
    if "chat" in decoding and not (texts or input):
        if as_json or output or {"next_tokens", "n_best"} & decoding.keys():
            raise OptionError("A conversation only prints replies. Pass TEXT or --input.")
        _converse(loaded, decoding)
        return
    # A reader wants to see the prompt; a pipe does not.
    echo = sys.stdout.isatty() and not input and "chat" not in decoding
    if not (input or data[1:] or as_json or output or {"next_tokens", "n_best"} & decoding.keys()):
        pieces = loaded.stream(data[0], **decoding)
        if echo:
            typer.secho(data[0], bold=True, nl=False)
        for piece in pieces:
            print(piece, end="", flush=True)
        print()
        return
    results = loaded.predict_each("generate", data, **reading, **output, **decoding)
    _print(results, "generate", as_json, output, data if echo else ())


def _converse(model: Any, options: dict[str, Any]) -> None:
    """A line of standard input is a turn."""
    model.stream("", **options)  # refuses a model that cannot chat, before anything is typed
    asking = sys.stdin.isatty()
    if asking:
        print("Type a message. Ctrl-D ends the conversation.", file=sys.stderr)
    messages: list[dict[str, str]] = []
    while True:
        print("> " * asking, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            messages.append({"role": "user", "content": line.strip()})
            reply = ""
            for piece in model.stream(messages, **options):
                print(piece, end="", flush=True)
                reply += piece
            print(flush=True)
            messages.append({"role": "assistant", "content": reply})


def _add_verb(task: str, summary: str) -> None:
    @with_flags(USE[task], OutputOptions, DataOptions, RuntimeOptions)
    def verb(
        model: ModelPath,
        texts: Texts = None,
        input: Input = None,
        as_json: AsJson = False,
        **options: Any,
    ) -> None:
        reading, output = pick(DataOptions, options), pick(OutputOptions, options)
        usage = pick(USE[task], options)
        if not (data := _source(texts, input, reading, "context_file" in usage)):
            raise OptionError(f"Pass TEXT to {task}, or --input FILE.")
        read = texts and [*texts, usage.get("context", "")]
        only_reads = not (issubclass(USE[task], DecodingOptions) or "context_file" in usage)
        loaded = _load(model, task, options, read, only_reads)
        _print(loaded.predict_each(task, data, **reading, **output, **usage), task, as_json, output)

    app.command(task, help=summary)(verb)


_add_verb("translate", "Translate each TEXT, which may be a whole document.")
_add_verb("summarize", "Summarize each TEXT, of any length.")
_add_verb("answer", "Find the answer to each TEXT in a context.")
_add_verb("tag", "Find the entities in each TEXT.")
_add_verb("embed", "Print a vector for each TEXT.")


@app.command("eval")
@with_flags(EvalOptions, LabelOptions, *_SCORED_WITH, RuntimeOptions)
def evaluate(
    task: TaskName, model: ModelPath, data: DataPath, as_json: AsJson = False, **options: Any
) -> None:
    """Score MODEL on DATA."""
    reading = pick(LabelOptions, options) | pick(EvalOptions, options)
    for group in _SCORED_WITH:
        reading |= pick(group, options)
    scores = _load(model, task, options).evaluate(task, data, **reading)
    print(json_text(scores) if as_json else show.scores(scores, ""))


@app.command()
@with_flags(RuntimeOptions)
def attention(
    model: ModelPath,
    text: Annotated[str, typer.Argument(metavar="TEXT")],
    out: Annotated[
        str, typer.Option(metavar="FILE", help="An .html or .png file.")
    ] = "attention.html",
    pair: Annotated[str | None, typer.Option(help="The second text of a pair.")] = None,
    target: Annotated[
        str | None, typer.Option(help="What an encoder-decoder writes. By default, its own output.")
    ] = None,
    layer: Annotated[int | None, typer.Option(help="With --head, the one to show, from 1.")] = None,
    head: Annotated[int | None, typer.Option(help="With --layer, the one to show, from 1.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    **options: Any,
) -> None:
    """Draw what every head of MODEL attends to in TEXT."""
    runtime = pick(RuntimeOptions, options) | {
        "precision": "fp32"
    }  # it is drawn from exact weights
    from headway.views.attention import check_saving

    check_saving(out, overwrite, layer, head)
    headway.load(model, **runtime).attention(text, pair, target).save(out, overwrite, layer, head)
    if "quiet" not in runtime:
        print(f"Wrote {out}.", file=sys.stderr)


@app.command()
@with_flags(ServeOptions, RuntimeOptions)
def serve(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Folders or hub names.")],
    **options: Any,
) -> None:
    """Serve each MODEL over HTTP, with OpenAI's API and a playground."""
    settings, runtime = ServeOptions.of(pick(ServeOptions, options)), pick(RuntimeOptions, options)
    from headway.server.main import run

    run(models, settings, RuntimeOptions.of(runtime))


@app.command()
@with_flags(RuntimeOptions)
def demo(
    out: Annotated[
        str | None, typer.Option(help="The model folder. By default, demo-model.")
    ] = None,
    minutes: Annotated[float, typer.Option(help="How long to train.")] = 0.9,
    **options: Any,
) -> None:
    """Train a small language model offline and, if the hub can be reached, a classifier."""
    from headway.cli.demo import run_demo

    run_demo(out, minutes, pick(RuntimeOptions, options))

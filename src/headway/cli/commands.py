"""The commands: thin doors onto `headway.api`, which each imports only once it is needed."""

import json
import shlex
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import headway
from headway.cli import STARTED
from headway.cli.flags import pick, with_flags
from headway.errors import OptionError
from headway.options import (
    DataOptions,
    DecodingOptions,
    RunOptions,
    RuntimeOptions,
    ScratchOptions,
    TrainOptions,
)

if TYPE_CHECKING:
    from headway.decoding.generation import Generation

app = typer.Typer(
    help="From a data file to a trained, scored transformer. Start with `headway demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

TaskName = Annotated[str, typer.Argument(metavar="TASK", help="What to learn: generate.")]
DataPath = Annotated[str, typer.Argument(metavar="DATA", help="A text file, or a folder of them.")]
ModelPath = Annotated[str, typer.Argument(metavar="MODEL", help="A model folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]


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
@with_flags(RunOptions, ScratchOptions, DataOptions, RuntimeOptions)
def train(task: TaskName, data: DataPath, as_json: AsJson = False, **options: Any) -> None:
    """Train a model on DATA, score it and save it."""
    checked = TrainOptions.of(options)
    from headway.api import train_since
    from headway.training.progress import scores_line

    model = train_since(STARTED, task, data, checked)
    if as_json:
        print(json.dumps({"out": str(model.folder), **model.metrics}))
        return
    for split, scores in model.metrics.items():
        print(f"{split}  {scores_line(scores)}")
    if not checked.quiet:
        print(f'Try: headway {task} {shlex.quote(str(model.folder))} "Some text"', file=sys.stderr)


@app.command()
@with_flags(DecodingOptions, DataOptions, RuntimeOptions)
def generate(
    model: ModelPath,
    texts: Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...", help="Prompts.")] = None,
    input: Annotated[
        str | None, typer.Option(metavar="FILE", help="Prompts, one a line; - is standard input.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Continue each TEXT. With none, write from the start."""
    if texts and input:
        raise OptionError("Pass TEXT or --input, not both.")
    if not input and (unused := pick(DataOptions, options)):
        raise OptionError(f"--{min(unused)} says how to read --input, which was not given.")
    decoding = pick(DecodingOptions, options)
    from headway.data.text import read_inputs

    prompts = (
        read_inputs(input, DataOptions.of(pick(DataOptions, options))) if input else texts or [""]
    )
    loaded = headway.load(model, **pick(RuntimeOptions, options))
    echo = sys.stdout.isatty()  # a reader wants to see the prompt; a pipe wants only the result
    if len(prompts) == 1 and not as_json and "next_tokens" not in decoding:
        pieces = loaded.stream(prompts[0], **decoding)
        if echo:
            typer.secho(prompts[0], bold=True, nl=False)
        for piece in pieces:
            print(piece, end="", flush=True)
        print()
        return
    for prompt, result in zip(prompts, loaded.generate_each(prompts, **decoding), strict=True):
        if echo and not as_json:
            typer.secho(prompt, bold=True, nl=bool(result.next_tokens))
        print(_json_line(result) if as_json else _readable(result))


def _json_line(result: "Generation") -> str:
    fields = asdict(result)
    if not result.next_tokens:
        del fields["next_tokens"]
    return json.dumps(fields, ensure_ascii=False)


def _readable(result: "Generation") -> str:
    odds = [f"{each.probability:7.2%}  {each.token!r}" for each in result.next_tokens]
    return "\n".join(odds) or result.text


@app.command("eval")
@with_flags(DataOptions, RuntimeOptions)
def evaluate(
    task: TaskName, model: ModelPath, data: DataPath, as_json: AsJson = False, **options: Any
) -> None:
    """Score MODEL on DATA."""
    loaded = headway.load(model, task, **pick(RuntimeOptions, options))
    scores = loaded.evaluate(task, data, **pick(DataOptions, options))
    if as_json:
        print(json.dumps(scores))
        return
    for name, value in scores.items():
        print(f"{name:15} {round(value, 4) if isinstance(value, float) else value}")


@app.command()
@with_flags(RuntimeOptions)
def demo(
    out: Annotated[
        str | None, typer.Option(help="The model folder. By default, demo-model.")
    ] = None,
    minutes: Annotated[float, typer.Option(help="How long to train.")] = 0.9,
    **options: Any,
) -> None:
    """Train a small model on Python's documentation, in about a minute and offline."""
    from headway.cli.demo import run_demo

    run_demo(out, minutes, pick(RuntimeOptions, options))

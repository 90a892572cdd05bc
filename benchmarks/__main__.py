import argparse
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

import torch

from benchmarks import bases, commands, finetuning, memory, pretraining, task_quality, task_speed


def _later(name: str) -> Callable[[Path, Path], None]:
    """A child's peak memory starts from its parent's, so peers are imported only where needed."""
    return lambda *arguments: resolve_name(f"benchmarks.{name}")(*arguments)


SUITES = {
    "speed": {
        "shakespeare": pretraining.shakespeare,
        "other-text": pretraining.other_text,
        "fine-tuning": finetuning.training_speed,
        **{name: partial(task_speed.beside_the_trainer, name) for name in task_speed.WORK},
        "classify": _later("reading.classify"),
        "spans": _later("reading.answer_tag_and_embed"),
        "generate": _later("writing.generate"),
        "beams": _later("writing.beams"),
        "verbs": _later("verbs.each_interface"),
        "cold": commands.cold_start,
        "busy": commands.beside_a_busy_process,
        "avx2": commands.with_avx2_alone,
        "serve-classify": _later("serving.classify"),
        "serve-chat": _later("serving.chat"),
        "overload": _later("serving.overload"),
        "memory": memory.within_a_budget,
    },
    "quality": {
        "shakespeare": pretraining.twenty_minutes,
        "memory": memory.whole_corpus,
        "banking77": finetuning.banking,
        "sst2": finetuning.published_sst2,
        **finetuning.DEFAULT_ROWS,
        "bases": bases.compare,
        **task_quality.ROWS,
        "precision": _later("precision.bounds"),
        "int8-memory": _later("precision.memory"),
        "million-rows": commands.a_million_rows,
    },
}

parser = argparse.ArgumentParser(prog="benchmarks")
parser.add_argument("suite", choices=SUITES)
parser.add_argument("--data", type=Path, required=True, help="see docs/performance.md")
parser.add_argument("rows", nargs="*", help="by default, all of the suite")
arguments = parser.parse_intermixed_args()
rows = SUITES[arguments.suite]
if unknown := set(arguments.rows) - rows.keys():
    parser.error(f"no row {min(unknown)}; there are {', '.join(rows)}")
if not arguments.data.is_dir():
    parser.error(
        f"no data at {arguments.data}; pass DATA=FOLDER, laid out as in docs/performance.md"
    )

chosen = arguments.rows or list(rows)
if chosen[1:]:  # each in a fresh process
    command = sys.executable, "-m", "benchmarks", arguments.suite, "--data", arguments.data
    sys.exit(max(abs(subprocess.run([*command, name]).returncode) for name in chosen))

cpu = torch.cpu.get_capabilities()
features = [name for name in ("avx2", "avx512_f", "avx512_bf16", "avx512_vnni") if cpu.get(name)]
packages = "torch", "numba", "transformers", "onnxruntime", "ctranslate2", "llama-cpp-python"
print(f"\n== {chosen[0]}")
print(f"CPU: {cpu.get('cpu_name')} ({', '.join(features)}), {torch.get_num_threads()} threads")
print(
    f"Python {platform.python_version()},",
    ", ".join(f"{x} {version(x)}" for x in packages),
    flush=True,
)
with tempfile.TemporaryDirectory() as folder:
    rows[chosen[0]](arguments.data.resolve(), Path(folder))

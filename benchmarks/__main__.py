import argparse
import platform
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import (
    bases,
    commands,
    finetuning,
    memory,
    precision,
    pretraining,
    reading,
    serving,
    task_quality,
    task_speed,
    verbs,
    writing,
)

SUITES = {
    "speed": {
        "shakespeare": pretraining.shakespeare,
        "other-text": pretraining.other_text,
        "fine-tuning": finetuning.training_speed,
        **{name: partial(task_speed.beside_the_trainer, name) for name in task_speed.WORK},
        "classify": reading.classify,
        "spans": reading.answer_tag_and_embed,
        "generate": writing.generate,
        "beams": writing.beams,
        "verbs": verbs.each_interface,
        "cold": commands.cold_start,
        "busy": commands.beside_a_busy_process,
        "avx2": commands.with_avx2_alone,
        "serve-classify": serving.classify,
        "serve-chat": serving.chat,
        "overload": serving.overload,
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
        "precision": precision.bounds,
        "int8-memory": precision.memory,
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

cpu = torch.cpu.get_capabilities()
features = [name for name in ("avx2", "avx512_f", "avx512_bf16", "avx512_vnni") if cpu.get(name)]
print(f"CPU: {cpu.get('cpu_name')} ({', '.join(features)}), {torch.get_num_threads()} threads")
packages = (
    "headway",
    "torch",
    "numba",
    "transformers",
    "onnxruntime",
    "ctranslate2",
    "llama-cpp-python",
)
print(f"Python {platform.python_version()},", ", ".join(f"{x} {version(x)}" for x in packages))
for name in arguments.rows or rows:
    print(f"\n== {name}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        rows[name](arguments.data.resolve(), Path(folder))

"""The peer: fine-tuning with the Trainer of `transformers`. Prints when each step ended."""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("base")
parser.add_argument("table", type=Path, help="a CSV of text and label")
parser.add_argument("--tuned", action="store_true", help="bf16, and batches grouped by length")
arguments = parser.parse_args()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

with arguments.table.open(newline="", encoding="utf-8") as file:
    texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
names = sorted(set(labels))
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.base)
rows = [
    {"input_ids": ids, "label": names.index(label)}
    for ids, label in zip(tokenizer(list(texts), truncation=True).input_ids, labels, strict=True)
]
# Headway has no dropout on attention weights, and without it the peer's attention is fused.
network = transformers.AutoModelForSequenceClassification.from_pretrained(
    arguments.base, num_labels=len(names), dtype=torch.float32, attention_dropout=0.0
)
ends = []


class Stopwatch(transformers.TrainerCallback):
    def on_step_end(self, *details, **more):
        ends.append(time.perf_counter())


with tempfile.TemporaryDirectory() as folder:
    tuning = {"bf16": True, "train_sampling_strategy": "group_by_length"} if arguments.tuned else {}
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=32,
        num_train_epochs=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        **tuning,
    )
    trainer = transformers.Trainer(
        network, settings, train_dataset=rows, processing_class=tokenizer, callbacks=[Stopwatch()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
print(json.dumps(ends))

"""The peer: fine-tuning with the Trainer of `transformers`.

Prints the real tokens of each step, and when it ended.
"""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path

import torch
import transformers
from transformers import DataCollatorForSeq2Seq, DataCollatorForTokenClassification

from benchmarks.process import BF16

parser = argparse.ArgumentParser()
parser.add_argument("task")
parser.add_argument("base")
parser.add_argument("data", type=Path)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--lora", type=int)
parser.add_argument("--tuned", action="store_true", help="bf16, and batches grouped by length")
arguments = parser.parse_args()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.base)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def load(kind, **settings):
    auto = getattr(transformers, f"AutoModelFor{kind}")
    return auto.from_pretrained(arguments.base, dtype=torch.float32, **settings)


def records():
    return map(json.loads, arguments.data.read_text(encoding="utf-8").splitlines())


# Headway has no dropout on attention weights, and without it the peer's attention is fused.
def classify():
    with arguments.data.open(newline="", encoding="utf-8") as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    names, encoded = sorted(set(labels)), tokenizer(list(texts), truncation=True).input_ids
    rows = [{"input_ids": x, "label": names.index(y)} for x, y in zip(encoded, labels, strict=True)]
    network = load("SequenceClassification", num_labels=len(names), attention_dropout=0.0)
    return network, rows, transformers.DataCollatorWithPadding(tokenizer)


def summarize():
    rows = [
        dict(tokenizer("summarize: " + row["text"], text_target=row["summary"]))
        for row in records()
    ]
    network = load("Seq2SeqLM", use_cache=False)
    for name, module in network.named_modules():  # nor has it any inside the feed-forward network
        if name.endswith("Attention"):
            module.dropout = 0.0
        elif name.endswith("DenseReluDense"):
            module.dropout.p = 0.0
    return network, rows, DataCollatorForSeq2Seq(tokenizer)


def generate():
    if arguments.data.suffix == ".txt":
        ids = torch.tensor(tokenizer(arguments.data.read_text(encoding="utf-8")).input_ids)
        rows = [{"input_ids": x, "labels": x} for x in ids.unfold(0, 512, 512).tolist()]
        return (
            load("CausalLM", attn_pdrop=0.0, use_cache=False),
            rows,
            DataCollatorForSeq2Seq(tokenizer),
        )
    rows = []
    for row in records():
        prompt, reply = tokenizer(
            [row["prompt"], row["completion"] + tokenizer.eos_token]
        ).input_ids
        rows.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    return load("CausalLM", use_cache=False), rows, DataCollatorForSeq2Seq(tokenizer)


def answer():
    rows = []
    for row in records():
        found = tokenizer(row["question"], row["context"], return_token_type_ids=False)
        start = found.char_to_token(row["answer_start"], sequence_index=1) or 0
        end = found.char_to_token(row["answer_start"] + len(row["answer"]) - 1, sequence_index=1)
        rows.append(dict(found, start_positions=start, end_positions=end or start))
    network = load("QuestionAnswering", attention_dropout=0.0)
    return network, rows, transformers.DataCollatorWithPadding(tokenizer)


def tag():
    rows, names = [], sorted({name for row in records() for name in row["tags"]})
    for row in records():
        found = tokenizer(row["tokens"], is_split_into_words=True, return_token_type_ids=False)
        labels = [-100 if n is None else names.index(row["tags"][n]) for n in found.word_ids()]
        rows.append(dict(found, labels=labels))
    network = load("TokenClassification", num_labels=len(names), attention_dropout=0.0)
    return network, rows, DataCollatorForTokenClassification(tokenizer)


network, rows, collate = globals()[arguments.task]()
if arguments.lora:
    import peft

    adapters = peft.LoraConfig(r=arguments.lora, target_modules="all-linear", task_type="CAUSAL_LM")
    network = peft.get_peft_model(network, adapters)
ends, tokens = [], []


def counting(batch):
    written = arguments.task == "summarize"
    tokens.append(sum(len(x["input_ids"]) + (len(x["labels"]) if written else 0) for x in batch))
    return collate(batch)


class Stopwatch(transformers.TrainerCallback):
    def on_step_end(self, *details, **more):
        ends.append(time.perf_counter())


with tempfile.TemporaryDirectory() as folder:
    tuning = {"bf16": BF16, "train_sampling_strategy": "group_by_length"} if arguments.tuned else {}
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=arguments.batch_size,
        num_train_epochs=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        **tuning,
    )
    trainer = transformers.Trainer(network, settings, counting, rows, callbacks=[Stopwatch()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
print(json.dumps({"ends": ends, "tokens": tokens}))

"""The baseline: nanoGPT's published CPU recipe, on the GPT-2 class of `transformers`.

python -m benchmarks.nanogpt TRAIN TEST [--tuned]
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.process import BF16

STEPS, WARMUP, BATCH, CONTEXT, RATE = 2000, 100, 12, 64, 1e-3
tuned = "--tuned" in sys.argv  # bf16 and fused AdamW, which the recipe does not have

train_text, test_text = (Path(name).read_text(encoding="utf-8") for name in sys.argv[1:3])
alphabet = {letter: i for i, letter in enumerate(sorted(set(train_text + test_text)))}
train = torch.tensor([alphabet[letter] for letter in train_text])

torch.manual_seed(1337)
sizes = {
    "vocab_size": len(alphabet),
    "n_positions": CONTEXT,
    "n_embd": 128,
    "n_layer": 4,
    "n_head": 4,
}
no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
unused = {"bos_token_id": None, "eos_token_id": None, "use_cache": False}
model = GPT2LMHeadModel(GPT2Config(activation_function="gelu", **sizes, **no_dropout, **unused))
groups = [
    {"params": [w for w in model.parameters() if w.dim() > 1], "weight_decay": 0.1},
    {"params": [w for w in model.parameters() if w.dim() == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=tuned)

for step in range(STEPS):
    cosine = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
    for group in optimizer.param_groups:
        group["lr"] = RATE * ((step + 1) / (WARMUP + 1) if step < WARMUP else 0.1 + 0.9 * cosine)
    windows = train[torch.randint(len(train) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
    with torch.autocast("cpu", torch.bfloat16, enabled=tuned and BF16):
        loss = cross_entropy(model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def nats_a_character(stride: int) -> float:
    """Over the last `stride` characters of each window."""
    windows = torch.tensor([alphabet[letter] for letter in test_text]).unfold(
        0, CONTEXT + 1, stride
    )
    total = 0.0
    for rows in windows.split(64):
        logits = model(rows[:, :-1]).logits[:, -stride:]
        total += cross_entropy(logits.flatten(0, 1), rows[:, -stride:].flatten(), reduction="sum")
    return float(total) / (len(windows) * stride)


start = time.perf_counter()
to_bits_a_byte = len(test_text) / len(test_text.encode()) / math.log(2)
scores = {
    "separate_windows": nats_a_character(CONTEXT) * to_bits_a_byte,  # as nanoGPT scores
    "bits_per_byte": nats_a_character(CONTEXT // 2) * to_bits_a_byte,  # as Headway scores
}
print(json.dumps(scores | {"scoring_seconds": time.perf_counter() - start}))

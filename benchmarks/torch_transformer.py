"""The peer for translation from scratch: `torch.nn.Transformer` with Adam, in bf16.

Its batches are grouped by length, and its rate falls to zero with the time. It prints the greedy
translation of each test line.
"""

import argparse
import math
import random
import sys
import time
import warnings
from pathlib import Path

import tokenizers
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.process import BF16

warnings.filterwarnings("ignore", "enable_nested_tensor")
STARTED = time.monotonic()
PAD, START, END = range(3)
WIDTH, BATCH, RATE = 256, 128, 1.5e-3

parser = argparse.ArgumentParser()
for name in "source", "target", "test":
    parser.add_argument(name, type=lambda x: Path(x).read_text(encoding="utf-8").splitlines())
parser.add_argument("minutes", type=float)
arguments = parser.parse_args()
torch.manual_seed(0)
random.seed(0)

tokenizer = tokenizers.ByteLevelBPETokenizer()
tokenizer.train_from_iterator(
    arguments.source + arguments.target, 4096, 2, False, ["<pad>", "<s>", "</s>"]
)


def encode(lines):
    return [torch.tensor([START, *each.ids, END]) for each in tokenizer.encode_batch(lines)]


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(4096, WIDTH), nn.Embedding(256, WIDTH)
        nn.init.normal_(self.tokens.weight, std=WIDTH**-0.5)
        self.body = nn.Transformer(WIDTH, 4, 3, 3, 2 * WIDTH, batch_first=True, norm_first=True)
        self.dropout = nn.Dropout(0.1)
        for module in self.body.modules():  # as in Headway, only what joins the residual is dropped
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
            elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module.dropout.p = 0.0

    def embed(self, ids):
        return self.dropout(
            self.tokens(ids) * math.sqrt(WIDTH) + self.places.weight[: ids.shape[1]]
        )

    def read(self, source):
        return self.body.encoder(self.embed(source), src_key_padding_mask=source == PAD)

    def write(self, target, memory, source):
        future = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        masks = {
            "tgt_mask": future,
            "tgt_is_causal": True,
            "memory_key_padding_mask": source == PAD,
        }
        return self.body.decoder(self.embed(target), memory, **masks)


def batches(pairs):
    while True:
        random.shuffle(pairs)
        pairs.sort(key=lambda pair: (len(pair[1]) // 2, len(pair[0]) // 2))
        for first in random.sample(starts := range(0, len(pairs), BATCH), len(starts)):
            yield [
                pad_sequence(side, True) for side in zip(*pairs[first : first + BATCH], strict=True)
            ]


network = Translator()
optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.98), fused=True)
pairs = list(zip(encode(arguments.source), encode(arguments.target), strict=True))
for step, (source, target) in enumerate(batches(pairs)):
    if (done := (time.monotonic() - STARTED) / 60 / arguments.minutes) >= 1:
        print(f"{step * BATCH / len(pairs):.1f} epochs", file=sys.stderr)
        break
    optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 200, 1, (1 - done) / 0.6)
    with torch.autocast("cpu", enabled=BF16):
        hidden = network.write(target[:, :-1], network.read(source), source)
        logits = (hidden @ network.tokens.weight.T).flatten(0, 1)
        wanted = target[:, 1:].flatten()
        loss = nn.functional.cross_entropy(logits, wanted, ignore_index=PAD, label_smoothing=0.1)
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

network.eval()
for first in range(0, len(arguments.test), 50):
    source = pad_sequence(encode(arguments.test[first : first + 50]), True)
    with torch.no_grad():
        memory, written = network.read(source), source[:, :1]
        while not (written == END).any(1).all() and written.shape[1] < 2 * source.shape[1]:
            logits = network.write(written, memory, source)[:, -1] @ network.tokens.weight.T
            written = torch.cat([written, logits.argmax(-1, keepdim=True)], dim=1)
    for ids in written.tolist():
        print(" ".join(tokenizer.decode(ids[: [*ids, END].index(END)]).split()))

"""A next-word model of three sentences, trained by a loop of your own."""

import torch
from torch import nn

from headway.nn import TransformerLanguageModel

sentences = ["the cat sat on the mat", "the dog chased a red ball", "birds sing each morning"]
words = ["[PAD]", "[END]", *sorted({word for each in sentences for word in each.split()})]
rows = [torch.tensor([words.index(x) for x in [*each.split(), "[END]"]]) for each in sentences]
ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
inputs, targets = ids[:, :-1], ids[:, 1:]  # each position predicts the word after it

torch.manual_seed(0)
model = TransformerLanguageModel(len(words), d_model=32, num_heads=4, num_layers=2, d_ff=64)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
for step in range(1, 151):
    loss = nn.functional.cross_entropy(
        model(inputs).flatten(0, 1), targets.flatten(), ignore_index=0
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}  loss {loss.item():.3f}")

for prompt in "the cat", "the dog", "birds":
    text = prompt.split()
    while text[-1] != "[END]" and len(text) < 12:
        logits = model(torch.tensor([[words.index(word) for word in text]]))
        text.append(words[logits[0, -1].argmax()])
    print(*text)

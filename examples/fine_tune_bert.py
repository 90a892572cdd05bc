"""BERT, fine-tuned by a loop of your own."""

import torch

import headway

texts = ["I loved it", "A joy from start to end", "Dull and far too long", "I want my money back"]
labels = torch.tensor([1, 1, 0, 0])

torch.manual_seed(0)
bert = headway.load("bert-base-uncased", task="classify", labels=["bad", "good"], precision="fp32")
optimizer = torch.optim.AdamW(bert.network.parameters(), lr=2e-5, fused=True)
bert.network.train()
for step in range(1, 11):
    loss = bert.network(bert.tokenize(texts), labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}  loss {loss.item():.3f}")

print("What a joy:", bert.classify("What a joy").label)
bert.save("my-bert", overwrite=True)

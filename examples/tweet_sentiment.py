"""Sentiment of short posts. Pass a table of texts and labels, or leave it out for the demo's
sample, which is model-written and model-labelled.
"""

import sys

import headway
from headway.cli.demo import SAMPLE

data = sys.argv[1] if sys.argv[1:] else SAMPLE
model = headway.train("classify", data, epochs=3, out="sentiment", overwrite=True)
print(f"Validation accuracy: {model.metrics['validation']['accuracy']:.1f}%")

for post in "What a wonderful day at the lake", "My flight is delayed yet again":
    result = model.classify(post, explain=True)
    strongest = max(result.explanation, key=lambda word: word.weight)
    print(f"{post}: {result.label}, {result.score:.0%}, mostly for {strongest.text!r}")

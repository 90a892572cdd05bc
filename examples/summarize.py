"""Summarize a text file of any length, or a short example."""

import sys
from pathlib import Path

import headway

EXAMPLE = (
    "The town council voted on Tuesday to reopen the old library, which has stood empty since a "
    "flood nine years ago. Repairs will take about eighteen months. The building will get a new "
    "roof, a lift and a reading room for children. Two members voted against the plan, and said "
    "that the money should go to the roads. Residents had gathered four thousand signatures."
)

text = Path(sys.argv[1]).read_text(encoding="utf-8") if sys.argv[1:] else EXAMPLE
model = headway.load("google-t5/t5-small")  # facebook/bart-large-cnn is far better, at 1.6 GB
print(model.summarize(text).text)

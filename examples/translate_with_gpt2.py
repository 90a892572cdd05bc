"""Teach GPT-2 a little German. For a real translator, pass thousands of pairs and more time."""

import headway

subjects = {"The dog": "Der Hund", "The cat": "Die Katze", "The child": "Das Kind"}
verbs = {"runs": "läuft", "sleeps": "schläft", "plays": "spielt", "sings": "singt"}
pairs = [
    {"en": f"{subject} {verb}.", "de": f"{subjects[subject]} {verbs[verb]}."}
    for subject in subjects
    for verb in verbs
]
unseen = pairs.pop()["en"]

options = {"steps": 20, "valid_fraction": 0, "out": "gpt2-en-de", "overwrite": True}
model = headway.train("translate", pairs, base="distilbert/distilgpt2", **options)
print(unseen, "->", model.translate(unseen).text)

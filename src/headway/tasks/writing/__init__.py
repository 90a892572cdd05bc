"""The tasks whose result is new text: generate, translate and summarize."""

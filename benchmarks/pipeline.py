"""The peer's cold command: VERB MODEL TEXT."""

import sys

import transformers

verb, name, text = sys.argv[1:]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
if verb == "classify":
    print(transformers.pipeline("text-classification", name)(text))
else:
    print(transformers.pipeline("text-generation", name)(text, max_new_tokens=20))

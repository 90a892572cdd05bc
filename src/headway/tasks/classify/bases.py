"""What a classifier starts from: the user's base, a default one, or a new network."""

from dataclasses import replace

from headway.data.labelled import Labelled
from headway.options import TrainOptions
from headway.runtime import Runtime
from headway.tasks.finetuning import MOST_OPERATIONS, Start, open_base
from headway.tasks.sizing import new_encoder
from headway.text.language import is_english

# By whether the text is English: the large default, then the small one, which learns more from few
# examples and in little time. docs/performance.md has the comparison.
_DEFAULTS = {
    True: ("FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L12-v2"),
    False: (
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ),
}
_OPERATIONS_A_CHARACTER = 9e7  # of training the larger default, roughly
_MANY_ROWS, _MANY_A_LABEL = 1000, 200
_LONGEST_WINDOW = 2048


def choose(
    data: Labelled, options: TrainOptions, operations_left: float, runtime: Runtime
) -> Start:
    labels, kind = max(1, len(data.labels)), data.kind
    if options.base == "scratch":
        texts = [*data.texts, *(data.pairs or ())]
        config, tokenizer = new_encoder(
            texts, options, operations_left, head="labels", num_labels=labels, label_kind=kind
        )
        return Start(config, tokenizer, config.max_len)

    name, why = options.base, ""
    if name is None:
        english = is_english(data.texts)
        affordable = operations_left if options.minutes else MOST_OPERATIONS
        few = len(data.texts) < max(_MANY_ROWS, _MANY_A_LABEL * len(data.labels))
        small = few or data.characters * _OPERATIONS_A_CHARACTER > affordable
        name = _DEFAULTS[english][small]
        language = "English" if english else "other languages"
        why = f"the {'small' if small else 'large'} default for {language}"
    start = open_base(
        name, why, lambda x: x.with_head("labels", labels, kind), _LONGEST_WINDOW, options, runtime
    )
    info = start.stored.info if start.stored and start.stored.config.head == "labels" else {}
    return replace(start, window=options.context_length or info.get("window", start.window))

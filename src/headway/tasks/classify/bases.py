"""What a classifier starts from: the user's base, a default one, or a new network."""

from dataclasses import dataclass, fields

from headway.checkpoint.stored import Stored
from headway.config import Config
from headway.data.labelled import Labelled
from headway.errors import OptionError
from headway.options import ScratchOptions, TrainOptions, flag
from headway.runtime import Runtime
from headway.tasks import sizing
from headway.text.language import is_english
from headway.text.learn import frame_texts, learn_tokenizer
from headway.text.tokenizer import Tokenizer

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
MOST_OPERATIONS = 1e15  # without a budget: about half an hour of a laptop
_LONGEST_WINDOW = 2048  # by default; a window's activations must all be in memory

# ModernBERT's design, so that `transformers` can load the result.
_MODERN = {
    "positions": "rotary",
    "norm_first": True,
    "skip_first_norm": True,
    "embedding_norm": True,
    "scale_embeddings": False,
    "activation": "gelu",
    "gated": True,
    "bias": ("labels",),
    "head_activation": "gelu",
    "head_norm": True,
    "drop_whole_tokens": True,
}


@dataclass(frozen=True)
class Start:
    config: Config
    tokenizer: Tokenizer
    window: int
    stored: Stored | None = None


def choose(
    data: Labelled, options: TrainOptions, operations_left: float, runtime: Runtime
) -> Start:
    if options.base == "scratch":
        return _new(data, options, operations_left)
    for declared in fields(ScratchOptions):
        if declared.name != "context_length" and getattr(options, declared.name):
            raise OptionError(f"{flag(declared.name)} shapes a new model. Add --base scratch.")

    name, why = options.base, ""
    if name is None:
        english = is_english(data.texts)
        affordable = operations_left if options.minutes else MOST_OPERATIONS
        few = len(data.texts) < max(_MANY_ROWS, _MANY_A_LABEL * len(data.labels))
        small = few or data.characters * _OPERATIONS_A_CHARACTER > affordable
        name = _DEFAULTS[english][small]
        language = "English" if english else "other languages"
        why = f", the {'small' if small else 'large'} default for {language}"
    stored = Stored(name, quiet=runtime.quiet)
    config = stored.classifier_config(max(1, len(data.labels)), data.kind)
    if (options.context_length or 0) > config.max_len:
        raise OptionError(f"--context-length can be at most {config.max_len} for this base.")
    if (options.freeze or 0) > config.layers - bool(options.lora):
        left = ", and --lora needs one that is not frozen" * bool(options.lora)
        raise OptionError(f"--freeze is too high: this base has {config.layers} layers{left}.")
    megabytes = stored.download_bytes / 1e6
    download = f"about {megabytes:,.0f} MB" if megabytes else "nothing"
    runtime.note(f"Base: {stored.name}{why}; {download} to download")
    window = stored.info.get("window", min(config.max_len, _LONGEST_WINDOW))
    return Start(config, stored.tokenizer, options.context_length or window, stored)


def _new(data: Labelled, options: TrainOptions, operations_left: float) -> Start:
    kind, size = options.tokenizer or "bpe", data.characters
    sample = [*data.texts, *(data.pairs or ())][:: 1 + size // 20_000_000]
    tokenizer = learn_tokenizer(
        kind, sample, options.vocab_size or (8192 if kind == "bpe" else 32768), False
    )
    frame_texts(tokenizer)
    layers, width = (4, 256) if min(size, operations_left / 2e7) > 1e7 else (2, 128)
    width, heads = sizing.width_and_heads(options, width)
    config = Config(
        vocab_size=len(tokenizer),
        encoder_layers=options.layers or layers,
        d_model=width,
        num_heads=heads,
        d_ff=options.ffn or (4 if options.style == "classic" else 2) * width,
        max_len=options.context_length or 512,
        head="labels",
        num_labels=max(1, len(data.labels)),
        label_kind=data.kind,
        **{} if options.style == "classic" else _MODERN,  # type: ignore[arg-type]
    )
    sizing.check_memory(config)
    return Start(config, tokenizer, config.max_len)

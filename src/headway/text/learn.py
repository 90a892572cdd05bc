"""Tokenizers learned from the user's own text."""

from collections import Counter
from collections.abc import Iterable

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, processors, trainers

from headway.errors import OptionError
from headway.text.tokenizer import Tokenizer

SPECIAL = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}

# Merges stay within a word, a number, a run of punctuation or a run of space, so a prompt that
# ends with one of those ends on a token boundary. Capped runs keep learning linear in the text.
_BPE_PIECE = (
    r"[ '’]?[\p{L}\p{M}]{1,32}| ?\p{N}{1,4}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,64}(?!\S)|\s{1,64}"
)
# In scripts without spaces a run of letters is a whole sentence, so each character is a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}_&&[^{_UNSPACED}]]"
_WORD = rf"{_LETTER}+(?:['’-]{_LETTER}+)*|\n|\S"
_NEEDLESS_SPACE = rf" (?=[.,;:!?)\]\n，。！？、{_UNSPACED}])|(?<=[\n(\[{_UNSPACED}]) "


def learn_tokenizer(kind: str, texts: Iterable[str], size: int, mark_start: bool) -> Tokenizer:
    """A vocabulary of at most `size` tokens. With `mark_start`, prompts begin with [CLS]."""
    tokenizer = {"bpe": _byte_pairs, "char": _characters, "word": _words}[kind](texts, size)
    if mark_start:
        frame_with(tokenizer, start=True)
    return tokenizer


def frame_with(tokenizer: Tokenizer, start: bool = False, end: bool = False) -> None:
    """Have its start token come before each text, or its end token after."""
    ids = {"START": tokenizer.start_id, "END": tokenizer.end_id}
    tokenizer.core.post_processor = processors.TemplateProcessing(
        single=["START"] * start + ["$A"] + ["END"] * end,
        special_tokens=[
            {"id": name, "ids": [number], "tokens": [tokenizer.core.id_to_token(number)]}
            for name, number in ids.items()
        ],
    )


def frame_texts(tokenizer: Tokenizer) -> None:
    """Have a learned tokenizer mark texts and pairs as BERT's does."""
    start, end = SPECIAL["bos"], SPECIAL["eos"]
    tokenizer.core.post_processor = processors.TemplateProcessing(
        single=f"{start} $A {end}",
        pair=f"{start} $A {end} $B {end}",
        special_tokens=[(start, tokenizer.start_id), (end, tokenizer.end_id)],
    )


def _byte_pairs(texts: Iterable[str], size: int) -> Tokenizer:
    special = {role: token for role, token in SPECIAL.items() if role != "unk"}  # bytes spell all
    if size < (least := 256 + len(special)):
        raise OptionError(f"--vocab-size must be at least {least} for BPE, which has every byte.")
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_BPE_PIECE), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=list(special.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return Tokenizer(core, special)


def _characters(texts: Iterable[str], size: int) -> Tokenizer:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    commonest = [character for character, _ in counts.most_common(size - len(SPECIAL))]
    vocabulary = {token: i for i, token in enumerate([*SPECIAL.values(), *sorted(commonest)])}
    core = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[], unk_token=SPECIAL["unk"]))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(list(SPECIAL.values()))
    return Tokenizer(core, SPECIAL)


def _words(texts: Iterable[str], size: int) -> Tokenizer:
    core = tokenizers.Tokenizer(models.WordLevel(unk_token=SPECIAL["unk"]))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    core.decoder = decoders.Sequence(
        [
            decoders.WordPiece(cleanup=False),  # a space between words
            decoders.Fuse(),
            decoders.Replace(Regex(_NEEDLESS_SPACE), ""),
        ]
    )
    trainer = trainers.WordLevelTrainer(
        vocab_size=size, special_tokens=list(SPECIAL.values()), show_progress=False
    )
    core.train_from_iterator(texts, trainer)
    return Tokenizer(core, SPECIAL)

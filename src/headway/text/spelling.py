"""Finding the characters that a pretrained vocabulary lacks, and adding them to it."""

import json
import unicodedata
from collections.abc import Iterable

import tokenizers
from tokenizers import AddedToken, decoders

from headway.text.tokenizer import Tokenizer


def unspellable(tokenizer: Tokenizer, characters: Iterable[str]) -> set[str]:
    """Those that it would write as its unknown token or, like T5's line break, as a space."""
    tried = sorted(x for x in characters if x == "\n" or unicodedata.category(x)[0] not in "CZ")
    rows = tokenizer.encode_targets([f"a{character}a" for character in tried])
    return {
        character
        for character, ids in zip(tried, rows, strict=True)
        if tokenizer.unknown_id in ids or (character == "\n" and "\n" not in tokenizer.decode(ids))
    }


def with_characters(tokenizer: Tokenizer, characters: set[str]) -> Tokenizer | None:
    """A copy with a token for each, after all the old ones. None if its kind cannot grow."""
    design = json.loads(tokenizer.core.to_str())
    if design["model"]["type"] != "Unigram" or len(design["model"]["vocab"]) != len(tokenizer):
        return None
    pieces, normalizer = design["model"]["vocab"], tokenizer.core.normalizer
    text = "".join(characters)
    wanted = set("".join((normalizer.normalize_str(text) if normalizer else text).split()))
    rarest = min(score for _, score in pieces)
    pieces += [[new, rarest] for new in sorted(wanted - {piece for piece, _ in pieces})]
    core = tokenizers.Tokenizer.from_str(json.dumps(design))
    if "\n" in characters:  # it must be found before the normalizer takes it for a space
        core.add_tokens([AddedToken("\n", normalized=False)])
        steps = [core.decoder, decoders.Fuse(), decoders.Replace("\n ", "\n")]
        core.decoder = decoders.Sequence(steps)
    return Tokenizer(core, tokenizer.special, tokenizer.chat_template)

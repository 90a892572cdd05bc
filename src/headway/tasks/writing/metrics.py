"""Scores of written text against references, in any script."""

import re
import unicodedata
from itertools import groupby, zip_longest
from typing import Any

from headway.text.sentences import is_unspaced, sentences

ROUGES = "rouge1", "rouge2", "rougeL", "rougeLsum"


def bleu_and_chrf(texts: list[str], references: list[list[str]]) -> dict[str, Any]:
    from sacrebleu.metrics import BLEU, CHRF

    sample = "".join(each[0][:200] for each in references[:200])
    unspaced, kind = sum(map(is_unspaced, sample)), "13a"
    if 4 * unspaced > len(sample):  # sacreBLEU has rules for Chinese; the others go by character
        kind = "zh" if 2 * len(re.findall("[\u4e00-\u9fff]", sample)) > 1.6 * unspaced else "char"
    streams: Any = list(zip_longest(*references))
    bleu = BLEU(tokenize=kind, force=True)
    return {
        "bleu": bleu.corpus_score(texts, streams).score,
        "chrf": CHRF().corpus_score(texts, streams).score,
        "signature": str(bleu.get_signature()),
    }


class _Words:
    """As rouge-score's own tokenizer for ASCII, which would drop every other letter."""

    def tokenize(self, text: str) -> list[str]:
        def kind(character: str) -> int:
            if unicodedata.category(character)[0] not in "LMN":
                return 0
            return 2 if is_unspaced(character) else 1

        words: list[str] = []
        for key, run in groupby(unicodedata.normalize("NFC", text).lower(), kind):
            joined = "".join(run)
            words += [] if key == 0 else [joined] if key == 1 else list(joined)
        return words


def rouge(texts: list[str], references: list[list[str]]) -> dict[str, float]:
    """The mean F1, each against the reference that suits it best, without stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    def by_sentence(text: str) -> str:
        found, gaps = sentences(text)
        return "\n".join(map(str.__add__, gaps, [*found, ""], strict=True))

    scorer = RougeScorer(ROUGES, tokenizer=_Words())
    each = [
        scorer.score_multi(list(map(by_sentence, wanted)), by_sentence(text))
        for text, wanted in zip(texts, references, strict=True)
    ]
    return {name: 100 * sum(x[name].fmeasure for x in each) / len(each) for name in ROUGES}

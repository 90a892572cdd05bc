"""Whether text needs a multilingual model."""

from collections.abc import Sequence

_SAMPLE = 300
_FOREIGN_SHARE = 0.15


def is_english(texts: Sequence[str]) -> bool:
    import py3langid

    # One short text says too little, so neighbours in the sample are joined.
    passages = [""]
    for text in texts[:: max(1, len(texts) // _SAMPLE)]:
        if len(passages[-1].encode()) >= 100:
            passages.append("")
        passages[-1] += " " + text[:500]
    foreign = [len(x) for x in passages if py3langid.classify(x.lower())[0] != "en"]
    return sum(foreign) <= _FOREIGN_SHARE * sum(map(len, passages))

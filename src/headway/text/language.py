"""Which language a text is in, and what languages are called."""

import re
from collections import Counter
from collections.abc import Sequence

_SAMPLE = 300
_FOREIGN_SHARE = 0.15
# ISO 639-1 and 639-3 codes, and English names.
_LANGUAGES = """
    af afr Afrikaans  ar ara Arabic  bg bul Bulgarian  bn ben Bengali  ca cat Catalan  cs ces Czech
    cy cym Welsh  da dan Danish  de deu German  el ell Greek  en eng English  es spa Spanish
    et est Estonian  eu eus Basque  fa fas Persian  fi fin Finnish  fr fra French  ga gle Irish
    he heb Hebrew  hi hin Hindi  hr hrv Croatian  hu hun Hungarian  id ind Indonesian
    is isl Icelandic  it ita Italian  ja jpn Japanese  ko kor Korean  lt lit Lithuanian
    lv lav Latvian  ms msa Malay  nl nld Dutch  no nor Norwegian  pl pol Polish  pt por Portuguese
    ro ron Romanian  ru rus Russian  sk slk Slovak  sl slv Slovenian  sr srp Serbian  sv swe Swedish
    sw swa Swahili  ta tam Tamil  te tel Telugu  th tha Thai  tr tur Turkish  uk ukr Ukrainian
    ur urd Urdu  vi vie Vietnamese  zh zho Chinese
"""
# What the languages call themselves, and what they call English.
_OWN_NAMES = """
    ar العربية  bg Български  ca Català  cs Čeština  cy Cymraeg  da Dansk  de Deutsch
    el Ελληνικά  es Español  es Espanol  et Eesti  eu Euskara  fa فارسی  fi Suomi
    fr Français  fr Francais  ga Gaeilge  he עברית  hr Hrvatski  hu Magyar  is Íslenska
    it Italiano  ja 日本語  ko 한국어  lt Lietuvių  lv Latviešu  nl Nederlands  no Norsk
    pl Polski  pt Português  pt Portugues  ro Română  ru Русский  sk Slovenčina
    sl Slovenščina  sv Svenska  sw Kiswahili  tr Türkçe  uk Українська  zh 中文
    en Englisch  en Anglais  en Inglés  en Inglês  en Inglese  en Engels  en Engelsk
    en Engelska  en Angielski  en Английский  en 英語  en 英语  en 英文  en 영어
"""
_SPELLINGS = re.findall(r"(\w+) (\w+) (\w+)", _LANGUAGES)
ENGLISH_NAMES = [name for _, _, name in _SPELLINGS]
CODES = {name.lower(): spellings[0] for spellings in _SPELLINGS for name in spellings}
CODES |= {name.lower(): code for code, name in re.findall(r"(\w+) (\w+)", _OWN_NAMES)}


def language_code(name: str) -> str:
    """`de` for de, deu, de-DE and German. Other names stay, in lower case."""
    name = name.strip().lower()
    return CODES.get(re.split("[-_]", name)[0], name)


def language_of(texts: Sequence[str]) -> str:
    """The commonest."""
    return _shares(texts).most_common(1)[0][0]


def is_english(texts: Sequence[str]) -> bool:
    shares = _shares(texts)
    return shares["en"] >= (1 - _FOREIGN_SHARE) * shares.total()


def _shares(texts: Sequence[str]) -> Counter[str]:
    """The characters of a sample, by language."""
    import py3langid

    # One short text says too little, so neighbours in the sample are joined.
    passages = [""]
    for text in texts[:: max(1, len(texts) // _SAMPLE)]:
        if len(passages[-1].encode()) >= 100:
            passages.append("")
        passages[-1] += " " + text[:500]
    shares: Counter[str] = Counter()
    for passage in passages:
        shares[py3langid.classify(passage.lower())[0]] += len(passage)
    return shares

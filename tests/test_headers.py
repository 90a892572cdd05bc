"""Which row is taken for the header. In the files here, " / " ends a line."""

from pathlib import Path

import pytest

from headway.data.parallel import KNOWN_TO_TRANSLATE
from headway.data.table import read_table
from headway.options import DataOptions

PHRASES = "Good morning,Guten Morgen / Thank you,Danke / See you later,Bis später"


def read(lines, names=(), **options):
    Path("a.csv").write_text(lines.replace(" / ", "\n"), encoding="utf-8")
    return read_table("a.csv", DataOptions(**options), names)


@pytest.mark.parametrize("times", [3, 60])
@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("Message,Spam", "Great phone and fast delivery#,spam / It died after a week#,ham"),
        ("comment,toxic,insult", "You are all fools here#,toxic,insult / What a nice day#,,"),
        ("word,tag", "This#,O / word,O / Paris#,B-LOC"),
        (
            "お問い合わせ内容,カテゴリ",
            "注文した商品がまだ届きません#,配送 / 返金をお願いします#,返金",
        ),
        ("고객 리뷰 내용,감정", "배송이 정말 빠르고 좋아요#,긍정 / 품질이 너무 안 좋아요#,부정"),
        ("Nội dung,Cảm xúc", "Sản phẩm rất tốt và nhanh#,tích cực / Giao hàng quá chậm#,tiêu cực"),
        ("Texte de l’avis;Note", "Très bon produit je recommande#;5 / Il ne marche pas#;1"),
        ("Nr.;Kommentar;Bewertung", "1#;Das war sehr gut#;gut / 2#;Das war gar nichts#;mies"),
        ("Description of the problem,Category", "It fell over again#,bug / Pay me back now#,bill"),
        ("sentence,0,1,2", "It fell over again#,0,1,0 / Pay me back now#,1,0,0"),
        ("Timestamp,How was it?,Tell us why you say so", "2024/01/02 10:0#,4,It was all good#"),
        ("Timestamp,1. How did you like it,2. Why", "2024/01/02 10:0#,4,It was all good#"),
        ("Original,Texto traducido", "Un perro corre solo#,A dog runs off alone#"),
        ("key,de,fr", "save#,Speichern#,Enregistrer# / open#,Öffnen#,Ouvrir#"),
        ("Your feedback 😊,Mood", "It fell over again#,sad / What a nice day#,glad"),
        ("ご意見・ご感想（自由記述）,満足度", "とても良かったです。#,満足 / 遅すぎました。#,不満"),
        (
            "What did you think?,Overall impression",
            "It fell over again#,bad / I like it a lot#,good",
        ),
        ("Position,Department", "Senior Buyer#,Supply and Logistics / Clerk#,People and Culture"),
        ("fr,de", "chien#,Hund# / chat#,Katze#"),
        ("text_es,de-DE", "el perro#,der Hund# / gato#,Katze#"),
        ("Comments", "Nice one# / Too slow#"),
    ],
)
def test_a_header_in_any_words_is_found(header, rows, times):
    lines = [header, *(rows.replace("#", str(n)) for n in range(times))]
    table = read(text := " / ".join(lines))
    assert table.header == header.replace(";", ",").split(",")
    assert len(table.rows) == text.count(" / ")


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (f"{PHRASES} / English,Englisch / Good night,Gute Nacht", 5),
        ("the dog,le chien / the cat,le chat / in,en / of,de / the house,la maison", 5),
        ("apple / banana / title / text / pear / plum", 6),
        (f"Hello,Hallo / {PHRASES}", 4),
        ("Good morning,Guten Morgen / I am hungry.,Ich habe Hunger. / Who is it?,Wer ist da?", 3),
        ("hello,bonjour / dog,chien / cat,chat", 3),
        ("no,no / it,eso / dog,perro", 3),
        (
            "Hello,Hallo"
            + " / A dog runs in the park,Ein Hund rennt im Park" * 9
            + f" / {PHRASES}",
            13,
        ),
        ("Loved it,positive / Hated it,negative / Would not buy again,negative", 3),
        ("Great / Too slow / Would not buy again / Hated it", 4),
        ("Lesson 3 / dog,chien / cat,chat / house,maison", 4),
        (f"#separator:comma / #html:true / {PHRASES} / I am hungry.,Ich habe Hunger.", 6),
        ("Hi,en / Where is it?,en / Wo ist es denn?,de / It is here.,en / Hier ist es.,de", 5),
        (f"Good night,Gute Nacht /  / Hello,Hallo / {PHRASES}", 5),
        (f"How are you?,Wie geht es dir? / {PHRASES}", 4),
        ("Front,Back /  / Hello,Hallo" + f" / {PHRASES}" * 20, 61),
        ("Wrong size" + " / Great app / Wrong size / It is awful" * 20, 61),
        ("It fell,bug,,7,web / Question,ask,call,8,web" + " / It fell over,bug,call,9,web" * 9, 11),
        ("rare,Where is my new card now?" + " / usual,Please send me a new card" * 9, 10),
        ("Is it good?,neutral / I love it,pos / I hate it,neg", 3),
        (
            "v1,v2,,, / ham,See you at ten,,, / spam,Win a car,now,, / ham,Call me soon,,,",
            3,
        ),
    ],
)
def test_no_row_is_lost(text, rows):
    assert sum(map(any, read(text, ["en", "de", "english"]).rows)) == rows


def test_a_rare_short_row_does_not_hide_a_header():
    long = " / A dog runs in the park,Ein Hund rennt im Park" * 20
    assert read(f"Englisch,Deutsch{long} / Thanks,Danke{long}").header == ["Englisch", "Deutsch"]


def test_one_name_twice_leaves_the_header_in_doubt():
    assert "Row 1" in read("question,question" + " / the dog,le chien" * 9).notes[0]


@pytest.mark.parametrize("header", ["Translation,Original", "Back,Front"])
def test_the_names_of_a_phrase_list_are_known_to_translation(header):
    assert read(f"{header} / Hello,Hallo / {PHRASES}", KNOWN_TO_TRANSLATE).has_header


def test_a_list_of_pairs_keeps_its_first():
    pairs = [("hello", "bonjour"), ("dog", "chien"), ("cat", "chat")]
    assert read_table(pairs, DataOptions()).rows == pairs


@pytest.mark.parametrize("place", [2, 100])
def test_a_given_name_may_come_again_as_data(place):
    rows = [f"w{n},O" for n in range(200)]
    rows[place] = "word,O"
    table = read(" / ".join(["Word,Tag", *rows]), text=["Word"])
    assert (table.header, len(table.rows)) == (["Word", "Tag"], 200)

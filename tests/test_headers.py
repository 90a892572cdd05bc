"""Which row is taken for the header. In the files here, " / " ends a line."""

from pathlib import Path

import pytest

from headway.data.dataset import read_with_target
from headway.data.parallel import KNOWN_TO_TRANSLATE, read_translations
from headway.data.table import read_table
from headway.errors import DataError
from headway.options import DataOptions, LabelOptions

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
        (f"Settings,Optionen / English,Deutsch / Español,Français / {PHRASES}", 6),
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


@pytest.mark.parametrize("row", ["question,question", "French,français"])
def test_one_name_twice_leaves_the_header_in_doubt(row):
    assert "Row 1" in read(row + " / the dog,le chien" * 9, KNOWN_TO_TRANSLATE).notes[0]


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


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("ok,neutral / Loved it,pos / Would not buy again,neg / Amazing!,pos / Too slow,neg", 1),
        ("Meinung,Urteil / Great,pos / Too slow,neg / Not bad,pos", 1),
        ("Thank you,Danke" + " / A dog runs in park #,Ein Hund rennt im Park #" * 3, 1),
        ("Yes,Ja" + " / A dog runs in park #,Ein Hund rennt im Park #" * 5, 1),
        ("answer,réponse" + " / dog#,chien#" * 30, 1),
        ("message,team / Wrong size,label" + " / It fell over again #,bug" * 9, 2),
    ],
)
def test_a_row_that_could_be_header_or_data_stops_training_until_that_is_settled(text, row):
    lines = [line.replace("#", str(n)) for n, line in enumerate(text.split(" / "))]
    read(" / ".join(lines))
    with pytest.raises(DataError, match=f"Row {row} of a.csv could be its header or data"):
        read_with_target("a.csv", LabelOptions(), {})
    for options, rows in [({"no_header": True}, 0), ({"text": [lines[0].split(",")[0]]}, 1)]:
        table, *_ = read_with_target("a.csv", LabelOptions(**options), {})
        assert len(table.rows) == len(lines) - rows


@pytest.mark.parametrize("title", ["Lesson three", "Source:,Survey", "Feedback / "])
def test_short_cells_under_a_title_could_be_the_header(title):
    table = read(f"{title} / Quelle,Ziel" + "".join(f" / dog{n},Hund{n}" for n in range(12)))
    assert table.header == ["Quelle", "Ziel"] or "could be its header or data" in table.doubt


@pytest.mark.parametrize("separator", ",;\t")
def test_a_title_may_be_a_familiar_name(separator):
    rows = "Avis,Humeur / It fell over again,sad / Fine,glad / I like it a lot,glad"
    table = read("Feedback /  / " + rows.replace(",", separator))
    assert (table.header, len(table.rows)) == (["Avis", "Humeur"], 3)


def reviews(times, end=""):
    return "".join(
        f" / It fell over on day {n} of the trip,{'ab'[n % 2]}{end}" for n in range(times)
    )


def test_a_header_with_an_unnamed_column_and_a_gap_below_is_no_title():
    table = read("text,label, / " + reviews(30, ",2024-01-02"))
    assert (table.header, table.doubt) == (["text", "label", ""], "")


@pytest.mark.parametrize("title", ["Customer feedback / All regions / ", "My training data / "])
def test_a_title_makes_no_header_of_an_ordinary_row(title):
    table = read(f"{title} / It was the only one to come in time,c" + reviews(60))
    assert (table.has_header, table.doubt) == (False, "")


def test_a_long_title_does_not_hide_familiar_names():
    title = "".join(f"Prepared by support team {n} for all of us / " for n in range(19))
    assert read(f"{title}Review,Sentiment" + reviews(60)).header == ["Review", "Sentiment"]


def test_a_title_as_wide_as_the_table_is_not_trusted_as_its_header():
    table = read("Exported by,Anna / Date,2026-03-01 /  / Bewertung,Stimmung" + reviews(100))
    assert "Row 4 of a.csv could be its header or data" in table.doubt


def test_a_title_above_cells_that_span_lines_is_passed_over():
    rows = "".join(f' / "A: Hi {n} / B: Hello / A: Bye",They meet {n}' for n in range(90))
    assert read("Reviews /  / Transcript,Title" + rows).header == ["Transcript", "Title"]


@pytest.mark.parametrize(
    "text",
    [
        "What did you think?,Sentiment" + reviews(30),
        "English,Hausa" + "".join(f" / dog{n},kare{n}" for n in range(30)),
    ],
)
def test_one_familiar_name_can_leave_no_doubt(text):
    table = read(text, KNOWN_TO_TRANSLATE)
    assert (len(table.rows), table.doubt) == (30, "")


@pytest.mark.parametrize(
    "row",
    [
        "I think my payment was cancelled.,reverted?",
        "I think my payment was cancelled.,Topic",
        "i think my payment was cancelled,topic",
    ],
)
def test_a_label_that_looks_like_a_heading_loses_no_row(row):
    table = read(row + reviews(60))
    assert table.doubt or len(table.rows) == 61


def test_naming_the_target_settles_the_header():
    assert read("What was it like?,Class / Great,pos / Too slow,neg / Not bad,pos").doubt
    table, target, _ = read_with_target("a.csv", LabelOptions(target="class"), {})
    assert (len(table.rows), target) == (3, 1)


def test_a_file_to_score_is_read_by_the_likelier_guess():
    read(
        "Thank you,Danke"
        + "".join(f" / A dog runs in park {n},Da rennt ein Hund {n}" for n in "123")
    )
    table, *_ = read_with_target("a.csv", LabelOptions(), {"columns": {"text": ["en"]}})
    assert table.doubt and "Row 1 was taken" in table.notes[0]


def test_phrases_above_many_long_texts_leave_no_doubt():
    rows = "".join(f" / We met and spoke for {n} hours,It took them {n} hours" for n in range(12))
    table = read("Meeting notes,Key points" + rows)
    assert (table.header, table.doubt) == (["Meeting notes", "Key points"], "")


def test_a_new_value_above_many_labels_leaves_no_doubt():
    rows = "".join(f" / Film {n},{'ab'[n % 2]}" for n in range(60))
    table = read("Meinung,Urteil" + rows)
    assert (table.header, table.doubt) == (["Meinung", "Urteil"], "")


@pytest.mark.parametrize(
    ("header", "languages"),
    [
        ("Englisch,Deutsch", ["en", "de"]),
        ("Français,Anglais", ["fr", "en"]),
        ("中文,英文", ["zh", "en"]),
        ("English word,German translation", ["en", "de"]),
        ("English (US),German (CH)", ["en", "de"]),
    ],
)
def test_languages_are_known_by_their_own_names(header, languages):
    read(f"{header} / Hello,Hallo / {PHRASES}")
    found = read_translations("a.csv", LabelOptions(), {})
    assert (list(found.facts["languages"]), len(found.examples)) == (languages, 4)

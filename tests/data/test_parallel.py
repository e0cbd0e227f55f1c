import csv
import gzip
import io
import random

import pytest

from seqtrain.data.errors import InputError
from seqtrain.data.parallel_module import ParallelData
from seqtrain.data.parallel_text import read_pairs
from seqtrain.data.text import arriving_words
from seqtrain.data.tokenizer import Tokenizer

PAIRS = [("Grüß dich", 'Say "hello"'), ("", ""), ("eins zwei", "one two")]


def write_pair(folder, source, target):
    for language, text in (("de", source), ("en", target)):
        (folder / f"text.v1.{language}").write_bytes(text.encode())
    return str(folder / "text.v1")


@pytest.mark.parametrize(
    "source",
    [
        "Grüß dich\n\neins zwei\n",
        "\ufeffGrüß dich\r\n\r\neins zwei",
        "Gru\u0308ß\tdich\n \neins\rzwei\n",
        "Grüß\u2028dich\n\x0c\neins\x85▁zwei \n",
    ],
    ids=ascii,
)
def test_only_a_line_feed_ends_a_sentence(tmp_path, source):
    assert read_pairs(write_pair(tmp_path, source, 'Say "hello"\n\none two\n'), "de", "en") == PAIRS


@pytest.mark.parametrize("endings", [("de.gz", "en"), ("DE", "EN"), ("de.GZ", "EN.GZ"), ("tsv.gz",), ("TSV.GZ",)])
def test_gzip_and_upper_case_extensions_change_nothing(tmp_path, endings):
    pairs = [PAIRS[0], PAIRS[2]]
    sides = zip(*pairs, strict=True) if len(endings) == 2 else [map("\t".join, pairs)]
    for ending, lines in zip(endings, sides, strict=True):
        pack = gzip.compress if ending.lower().endswith(".gz") else bytes
        (path := tmp_path / f"été, 2.{ending}").write_bytes(pack("\r\n".join(lines).encode("utf-8-sig")))
    assert read_pairs(str(tmp_path / "été, 2" if len(endings) == 2 else path), "de", "en") == pairs


def test_a_quoted_tab_stays_in_its_sentence(tmp_path):
    (tmp_path / "a.tsv").write_text('"eins\tzwei"\tone two\ndrei\tthree\n')
    assert read_pairs(str(tmp_path / "a.tsv"), None, None) == [PAIRS[2], ("drei", "three")]


def test_a_pair_is_named_by_its_file(tmp_path):
    prefix = write_pair(tmp_path, "a\nb\n", "c\nd\n")
    data = ParallelData(val={"demo": "demo:val", "mine": prefix}, source="de", target="en")
    assert data.pairs["val"][501] == ("b", "d")
    assert data.item_name("val", 501) == f"{prefix}, pair 2"


def test_tables_and_prefixes_can_be_mixed(tmp_path):
    (tmp_path / "a.TSV").write_bytes('\ufeffGrüß dich\tSay "hello"\r\n\r\neins zwei\tone two'.encode())
    names = [str(tmp_path / "a.TSV"), write_pair(tmp_path, "drei", "three")]
    assert list(ParallelData(train=names, source="de", target="en").pairs["train"]) == [
        PAIRS[0],
        PAIRS[2],
        ("drei", "three"),
    ]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, None])
def test_a_spreadsheets_quoting_is_undone_and_the_texts_own_is_kept(tmp_path, quoting):
    pairs = [('"Hallo"', 'He says "hello"'), ("eins", '"One," she said, "two"')]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        if quoting is None:
            file.writelines(f"{source}\t{target}\n" for source, target in pairs)
        else:
            csv.writer(file, delimiter="\t", quoting=quoting).writerows(pairs)
    assert read_pairs(str(tmp_path / "a.tsv"), None, None) == pairs


def test_mistakes_name_the_file_and_line(tmp_path):
    prefix = write_pair(tmp_path, "a\nb\nc\n", "a\nb\n")
    (tmp_path / "three.tsv").write_text("a\tb\nc\td\te\n")
    (tmp_path / "latin.tsv").write_bytes("a\tb\nä\tb\n".encode("latin-1"))
    (tmp_path / "empty.tsv").touch()
    (tmp_path / "cut.tsv.gz").write_bytes(gzip.compress(b"a\tb\n" * 99)[:-9])
    (tmp_path / "mac.tsv").write_bytes(b"a\tb\rc\td\r")
    for name, languages, message in [
        (prefix, ("de", "en"), r"text.v1.de has 3 lines, but .*text.v1.en has 2"),
        (prefix, ("de", "fr"), "text.v1.fr: no such file"),
        (prefix, (None, "en"), "data.source=de data.target=en"),
        (tmp_path / "three.tsv", (None, None), "three.tsv, line 2: .* 3 column"),
        (tmp_path / "latin.tsv", (None, None), "latin.tsv, line 2: not UTF-8"),
        (tmp_path / "mac.tsv", (None, None), "carriage return"),
        (tmp_path / "cut.tsv.gz", (None, None), "cut.tsv.gz: cannot unpack"),
        (prefix, ("de", "de"), "both de"),
        (tmp_path / "empty.tsv", (None, None), "holds no sentences"),
    ]:
        with pytest.raises(InputError, match=message):
            read_pairs(str(name), *languages)


def test_multi30k_stays_aligned_past_its_tab(test_data):
    pairs = read_pairs(str(test_data / "multi30k" / "train"), "de", "en")
    assert len(pairs) == 29000
    assert all(source and target for source, target in pairs)


def test_the_demos_splits_share_no_sentence():
    splits = [read_pairs(f"demo:{split}", None, None) for split in ("train", "val", "test")]
    assert len({source for pairs in splits for source, _ in pairs}) == 21000


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a bc\r\n\n d", ["a", "bc", "", "", "d", ""]), ("a\n", ["a", ""]), ("a\u2028b ", ["a", "b", ""]), ("", [])],
)
def test_words_arrive_with_the_ends_of_their_lines(text, expected):
    assert list(arriving_words(io.StringIO(text, newline="\n"))) == expected


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
def test_each_word_ends_with_one_marked_piece(kind):
    tokenizer = Tokenizer.train(["ein Mann, der sieht", "a man"], kind, 30, mark_word_ends=True)
    for word in ("Mann,", "a", "☃", "man☃"):
        *inner, last = (tokenizer.ends_word[label] for label in tokenizer.encode(word))
        assert last
        assert not any(inner)
    assert tokenizer.encode("a Mann,") == tokenizer.encode("a") + tokenizer.encode("Mann,")


def test_batches_hold_each_usable_pair_once_within_the_budget(tmp_path):
    rng = random.Random(0)
    sides = [["x" * rng.randint(0, 60) for _ in range(300)] for _ in range(2)]
    prefix = write_pair(tmp_path, *("".join(f"{line}\n" for line in side) for side in sides))
    data = ParallelData(train=prefix, val=prefix, source="de", target="en", batch_tokens=400, max_length=50)
    data.build_datasets(tokenizer := Tokenizer.train(["x"], "char", 0, mark_word_ends=True))
    usable = [index for index, pair in enumerate(zip(*sides, strict=True)) if all(0 < len(side) < 50 for side in pair)]
    for split, expected in (("train", usable), ("val", range(300))):
        seen = []
        for plan in data.samplers[split]:
            batch = data.datasets[split][plan]
            assert len(plan.indices) * batch.source.shape[1] <= 400
            for source, target, length, index in zip(*(tensor.tolist() for tensor in batch), strict=True):
                assert source[-1] == len(tokenizer)
                assert set(target[max(0, length - 1) :]) == {len(tokenizer)}
                if length:
                    seen.append(index)
                    assert tokenizer.decode(source[: source.index(len(tokenizer))]) == sides[0][index]
                    assert tokenizer.decode(target[: length - 1]) == sides[1][index]
        assert sorted(seen) == list(expected)

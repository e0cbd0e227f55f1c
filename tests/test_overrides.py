import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from seqtrain.data.errors import InputError
from seqtrain.overrides import as_override, check_setting

AWKWARD = [
    "mes données/a (1).jsonl",
    "l'été.tsv",
    'a "b".csv',
    "a=b:c",
    "007",
    "true",
    "a\\b\\",
    "${corpus}/é",
    "~/日本",
]


def parse(argument, sweeping=False):
    return OverridesParser.create().parse_override(as_override(argument, sweeping))


@pytest.mark.parametrize("key", ["data.train", "+data.test.calls", "run_dir", "checkpoint", "corpus", "text_file"])
def test_a_path_needs_no_quotes(key):
    for path in [*AWKWARD, "a, b.txt", "[2024] talks/{x}.txt", "'90s/a.txt"]:
        assert parse(f"{key}={path}").value() == path


@pytest.mark.parametrize("path", AWKWARD)
def test_nor_does_one_in_a_list_in_named_sets_or_in_a_sweep(path):
    assert parse(f"input=[{path}, demo:val]").value() == [path, "demo:val"]
    sets = parse(f"data.train={{a:{path}, b: [demo:val,{path}],c:demo:val}}").value()
    assert sets == {"a": path, "b": ["demo:val", path], "c": "demo:val"}
    assert [choice.text for choice in parse(f"data.test={path},b", sweeping=True).value().list] == [path, "b"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("null", None),
        ("", ""),
        ("[]", []),
        ("'a,b'", "a,b"),
        ("['a, [1].txt', \"b,c\" ,é]", ["a, [1].txt", "b,c", "é"]),
        ("{a:'x, y',b:null}", {"a": "x, y", "b": None}),
    ],
)
def test_hydras_own_spelling_still_holds(value, expected):
    assert parse(f"data.val={value}").value() == expected


def test_a_transcript_needs_no_quotes():
    for text in ("six, nine", "[noise] it's 5 [noise]", "42"):
        assert parse(f"text={text}").value() == text


def test_a_group_takes_names_only(tmp_path):
    (tmp_path / "model").mkdir()
    for value in ("a", "'7'", "[a,b]", "[]", "a,b", "glob(a*)", "{dim:3}"):
        check_setting(f"model={value}", True, tmp_path)
    for value in ("7", "null", "false", "[a,7]", "a,7", "range(3)"):
        with pytest.raises(InputError, match="model takes the name of a file"):
            check_setting(f"model={value}", True, tmp_path)

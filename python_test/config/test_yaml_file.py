import pytest

from easydel_core.errors import UserError
from easydel_like.config.yaml_file import MAX_CHARACTERS, parse_yaml, read_yaml

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
MERGE_BOMB = "a0: &a0 {k: v}\n" + "".join(
    f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 40)
)
TOWER = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings(tmp_path, encoding):
    (tmp_path / "run.yaml").write_bytes(
        "name: Zoë\r\ntext: |\r\n  a\r\n  b\r\n---\r\n".encode(encoding)
    )
    assert read_yaml(tmp_path / "run.yaml") == {"name": "Zoë", "text": "a\nb\n"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2e-5", 0.00002),
        ("1.5E3", 1500.0),
        (".5", 0.5),
        ("-1", -1),
        ("0", 0),
        ("4_096", 4096),
        ("010", "010"),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("123e4567", "123e4567"),
        ("true", True),
        ("", None),
    ],
)
def test_scalars_mean_what_they_look_like(text, value):
    found = parse_yaml(f"key: {text}", "text")["key"]
    assert (found, type(found)) == (value, type(value))


def test_ordinary_anchors_and_merges_work():
    assert parse_yaml("a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}", "text")["b"] == {
        "x": 1,
        "y": 3,
    }


BROKEN = {
    "duplicate": ("a: 1\nb:\n  c: 1\n  c: 2", "line 4: c is already set on line 3"),
    "bomb": (BOMB, "aliases expanded"),
    "merge bomb": (MERGE_BOMB, "aliases expanded"),
    "loop": ("a: &a [*a]", "line 1: an alias refers"),
    "deep": ("a: " + "[" * 5000, "50 levels"),
    "deep through aliases": (TOWER, "50 levels"),
    "large": ("#" * (MAX_CHARACTERS + 1), "over the limit"),
    "python": ("a: !!python/object/apply:os.getcwd []", "line 1: .*plain keys"),
    "wrong tag": ("a: !!int x", "line 1: .*no valid int"),
    "tab": ("a:\n\tb: 1", "line 2: .*not tabs"),
    "wide space": ("a:\n\u00a0\u00a0b: 1", "line 2 is indented"),
    "wide space after key": ("a:\u00a01\nb: 2", "line 1 has a non-breaking"),
    "backslash": ('a: "C:\\data"', "line 1: .*single quotes"),
    "control": ("a: 1\nb: \x07", "line 2 holds the control"),
    "two documents": ("a: 1\n---\na: 2", "2 YAML documents"),
    "list": ("- a", "key: value"),
    "empty": ("# nothing", "is empty"),
    "legacy": ("a: 1\nb: \udce9", "line 2: this is not UTF-8"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_the_cause(tmp_path, name):
    text, cause = BROKEN[name]
    (tmp_path / "run.yaml").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(UserError, match=rf"run\.yaml.*{cause}"):
        read_yaml(tmp_path / "run.yaml")


def test_a_missing_file_or_a_folder(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        read_yaml(tmp_path / "run.yaml")
    with pytest.raises(UserError, match="cannot be read"):
        read_yaml(tmp_path)

import re
from types import SimpleNamespace

import pytest

from engines.core.errors import AbreastError
from service.config.labels import labels_for

NAMES = ("person", "traffic light", "vélo, rouge")


@pytest.fixture
def labels(tmp_path):
    def read(name, text, classes=3):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return labels_for("m", SimpleNamespace(class_count=classes), tmp_path / name)

    return read


@pytest.mark.parametrize("separator", [" ", "  ", "\t", ": ", ":", ",", ", ", ";", " = ", ". ", " - ", ".0,"])
def test_numbers_before_the_names_give_the_order(labels, separator):
    assert labels("a.txt", "".join(f"{n}{separator}{NAMES[n]}\n" for n in (1, 0, 2))) == NAMES


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'person,\ntraffic light,\n"vélo, rouge",\n,\n'),
        ("a.csv", '"0","person"\n"1","traffic light"\n"2","vélo, rouge"\n'),
        ("a.txt", "person\ntraffic\xa0light\nvélo, rouge"),
        ("a.txt", 'person, traffic light, "vélo, rouge"\n'),
        ("a.txt", '"person";"traffic light";"vélo, rouge";'),
        ("a.txt", "{0: 'person',\n 1: 'traffic light',\n 2: 'vélo, rouge'}"),
        ("a.txt", '["person",\n"traffic light",\n"vélo, rouge"]'),
        ("data.yaml", "nc: 3\nnames: ['person', traffic light,  # two\n        'vélo, rouge']  # names\nval: x\n"),
        ("data.yaml", "# Classes\nnames:\n  0: person  # one\n\n  1: traffic light\n  2: vélo, rouge\nurl: |\n  3: x"),
        ("data.YML", "names:\n- person\n# two\n- 'traffic light'\n- vélo, rouge\nnc: 3\n"),
        ("data.txt", 'train: a\nval: b\nnames: [\n  person,\n  traffic light,\n  "vélo, rouge",\n]\n'),
    ],
)
def test_the_forms_that_other_tools_write(labels, name, text):
    assert labels(name, text) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("30 km/h", "50 km/h"),
        ("0", "1", "2"),
        ("a", "&amp;", "b,"),
        ("0-9", "10-19"),
        ("1 euro", "note", "card"),
        ("cat, tabby",),
        ("'s'a'",),
    ],
)
def test_names_that_only_look_like_a_form_are_kept(labels, names):
    assert labels("a.txt", "\n".join(names), len(names)) == names


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "1 cat\n2 dog\n3 hen", "none has the number 0"),
        ("a.txt", "0 cat\n1 dog\n3 hen", "none has the number 2"),
        ("a.txt", "0 cat\n1 dog\n1 hen", "none has the number 2"),
        ("a.csv", "id,name\n0,cat\n1,dog", "'id,name' is not a number and a name"),
        ("a.txt", "cat, dog", "has 2 names, and the model has 3"),
        ("data.yaml", "train: a\nval: b\nnc: 3", "holds no list of names"),
        ("data.yaml", "names: coco.names\nval: b\nnc: 3", "holds no list of names"),
        ("a.json", '{"1": "cat", "2": "dog", "3": "hen"}', "holds no class names"),
    ],
)
def test_what_could_be_misread_is_refused(labels, name, text, message):
    with pytest.raises(AbreastError, match=re.escape(message)):
        labels(name, text)


@pytest.mark.parametrize("form", ["names: [{}, {}]", "names:\n- {}\n- {}", "names:\n\t0: {}  # one\n\t1: {}"])
@pytest.mark.parametrize("names", [("no", "on"), ("007", "1.10"), ("null", "~"), ("?", "*"), ("!x", "a: b")])
def test_yaml_names_stay_as_written(labels, form, names):
    assert labels("data.yaml", 'path: "C:\\Users"\n' + form.format(*names), 2) == names


def test_yaml_names_in_braces(labels):
    assert labels("data.yaml", "names: {1: no, 0: 'a, b'}", 2) == ("a, b", "no")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nc: 3\nnames: [cat, dog", "not valid YAML (line 2: "),
        ("names:\n 0: a\n 1: b\n 1: c\n 2: d", "none has the number 3"),
        ("names: " + "[" * 100_000, "nested too deeply"),
        ("names:\n a0: &a0 [x]\n" + "".join(f" a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(99)), "no list"),
    ],
    ids=["unclosed", "number twice", "deep", "alias bomb"],
)
def test_broken_yaml_is_refused(labels, text, message):
    with pytest.raises(AbreastError, match=re.escape(message)):
        labels("data.yaml", text)

"""`thinwire report`, on a stored run folder of format 1."""

import base64
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from thinwire import InputError
from thinwire.lab.report import write_report

STORED = Path(__file__).parents[1] / "stored" / "run-1"


class Page(HTMLParser):
    def __init__(self, runs, folder):
        super().__init__()
        self.tags, self.text = [], ""
        write_report(runs, folder / "report.html")
        self.feed((folder / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "run"))


def test_the_page_is_whole_and_names_stay_text(tmp_path):
    name = "<script>alert(1)<b $x_$ \"é'&amp;"
    page = Page([Path(shutil.copytree(STORED, tmp_path / name))], tmp_path)
    result = json.loads((STORED / "run.json").read_text())["result"]
    assert page.text.count(name) == 2
    assert f"{result['accuracy']:.2%}" in page.text
    assert all(
        key in page.text for key in json.loads((STORED / "details.json").read_text())["layers"]
    )
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    pictures = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert len(pictures) == 3
    for picture in pictures:
        data = base64.b64decode(picture.removeprefix("data:image/svg+xml;base64,"))
        assert ElementTree.fromstring(data).tag.endswith("svg")


@pytest.mark.parametrize("metrics", ["", '{"step": 10, "sec'])
def test_a_run_that_is_under_way(run, tmp_path, metrics):
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"result": None}))
    (run / "metrics.jsonl").write_text(metrics)
    (run / "details.json").unlink()
    assert "0 of 10, unfinished" in Page([run], tmp_path).text


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("run.json", '{"format": 2}', "newer thinwire"),
        ("run.json", "[]", "run.json is damaged"),
        ("metrics.jsonl", '\n{"step": "ten"}\n', "metrics.jsonl, line 2 is damaged: step"),
        ("details.json", "{", "details.json is damaged"),
    ],
)
def test_a_damaged_run_is_named(run, tmp_path, name, text, says):
    (run / name).write_text(text)
    with pytest.raises(InputError, match=re.escape(says)):
        Page([run], tmp_path)


def test_bad_paths(run, tmp_path):
    with pytest.raises(InputError, match="not a run folder"):
        Page([tmp_path], tmp_path)
    with pytest.raises(InputError, match="ends in"):
        write_report([run], run / "run.json")
    with pytest.raises(InputError, match="cannot write"):
        Page([run], tmp_path / "absent")

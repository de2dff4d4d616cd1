import json

import pytest

from tests.app.conftest import unrender

BALL = {"shape": "ball", "position": [10.0, 20.0]}


def scene(name, *objects):
    return {"image_filename": name, "objects": list(objects)}


@pytest.fixture
def evaluate(tmp_path, capsys):
    """Returns the scores and the notices, or ``None`` and the error."""

    def run(predicted, truth, encoding="utf-8"):
        for name, content in (("p.json", predicted), ("t.json", truth)):
            content = {"scenes": content} if isinstance(content, list) else content
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
            (tmp_path / name).write_text(text, encoding)
        code = unrender("evaluate", tmp_path / "p.json", tmp_path / "t.json", "--json")
        printed = capsys.readouterr()
        return None if code else json.loads(printed.out), printed.err

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_scenes_are_paired_by_name(evaluate, encoding):
    off = BALL | {"position": [13.0, 20.0], "confidence": 0.5}
    predicted = [scene("b.png", off), scene("e\u0301te\u0301.png", BALL)]
    scores, _ = evaluate(
        predicted, [scene("images\\été.png", BALL), scene("b.png", BALL)], encoding
    )
    assert scores["ap"] == {"inf": 100, "8": 100, "4": 100, "2": 50, "1": 50}
    assert scores["wholly_right"]["1"] == 50


def test_clevr_files_are_scored_in_world_units_on_the_predicted_images(evaluate):
    true = {"size": "small", "3d_coords": [1.0, -2.0, 0.35], "pixel_coords": [5, 5, 9.1]}
    ours = {"size": "small", "position": [1.0, -1.9], "pixel": [5.0, 5.0]}
    truth = {"info": {}, "scenes": [scene("a.png", true), scene("b.png", true)]}
    scores, notice = evaluate([scene("a.png", ours)], truth)
    assert (scores["ap"]["0.125"], scores["ap"]["0.0625"]) == (100, 0)
    assert "1 of the 2 true scenes have no prediction" in notice


def test_an_image_that_failed_counts_as_missed(evaluate):
    predicted = {"scenes": [scene("a.png", BALL)], "errors": [{"image_filename": "b.png"}]}
    scores, _ = evaluate(predicted, [scene("a.png", BALL), scene("b.png", BALL)])
    assert scores["ap"]["inf"] == 50


@pytest.mark.parametrize(
    ("predicted", "message"),
    [
        ('{"scenes": [', "not valid JSON"),
        ("[]", 'a list called "scenes"'),
        ({"format": 2, "scenes": []}, "format 2"),
        ([], "has no scenes"),
        ([{"objects": []}], "image_filename"),
        ([scene("other.png")], "no scenes for 'other.png'"),
        ([scene("a.png"), scene("a.png")], "same image"),
        ([scene("a.png", BALL | {"position": ["1", "2"]})], "not a list of numbers"),
        ([scene("a.png", BALL | {"confidence": float("nan")})], "confidence nan"),
        ([scene("a.png", BALL | {"shape": "Ball "})], "is spelt 'Ball ' elsewhere"),
        ([scene("a.png", BALL, BALL | {"shape": None})], "has no 'shape'"),
        ([scene("a.png", {"shape": "ball"})], "need a 'position'"),
        ([scene("a.png", {"position": [1, 2]})], "label 'shape'"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(evaluate, predicted, message):
    scores, error = evaluate(predicted, [scene("a.png", BALL)])
    assert scores is None
    assert message in error

import pytest

from unrender.journal import Journal

SETTINGS = {"command": "count", "seed": 0}


def start(folder, inputs, overwrite=False, **settings):
    return Journal(folder, SETTINGS | settings, inputs, ["out.json"], overwrite)


@pytest.fixture
def folder(tmp_path):
    with start(tmp_path, {"a": "1", "b": "2", "c": "3"}) as journal:
        journal.add(["a", "b"], {"b": "B", "a": "A"})
    return tmp_path


def test_the_same_job_continues(folder):
    with start(folder, {"a": "1", "b": "2", "c": "3"}) as journal:
        assert journal.has(["a", "b"])
        assert not journal.has(["c"])
        assert list(journal) == ["A", "B"]


def test_inputs_may_be_added_and_a_recut_batch_is_done_again(folder):
    with start(folder, {"new": "9", "a": "1", "b": "2", "c": "mended"}) as journal:
        assert not journal.has(["b"])


@pytest.mark.parametrize(
    ("inputs", "settings", "reason"),
    [
        ({"a": "1", "b": "changed"}, {}, "b has changed"),
        ({"a": "1"}, {}, "b is not an input now"),
        ({"a": "1", "b": "2"}, {"seed": 1}, "differs in its seed"),
    ],
)
def test_another_job_is_refused_until_it_overwrites(folder, inputs, settings, reason):
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{reason}.*--overwrite"):
            start(folder, inputs, **settings)
    with start(folder, inputs, overwrite=True, **settings) as journal:
        assert list(journal) == []


def test_overwrite_keeps_the_same_jobs_progress(folder):
    with start(folder, {"a": "1", "b": "2"}, overwrite=True) as journal:
        assert journal.has(["a", "b"])


def test_an_output_of_unknown_origin_is_left_alone(tmp_path):
    (tmp_path / "out.json").write_text("precious")
    with pytest.raises(ValueError, match=r"holds out\.json"):
        start(tmp_path, {"a": "1"})
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with start(tmp_path, {"a": "1"}), pytest.raises(ValueError, match="another run"):
        start(tmp_path, {"a": "1"})


def test_a_name_that_is_not_utf8_is_kept(tmp_path):
    name = b"caf\xe9.png".decode(errors="surrogateescape")
    with start(tmp_path, {name: "1"}) as journal:
        journal.add([name], {name: name})
        assert list(journal) == [name]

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


def test_overwrite_computes_afresh(folder):
    with start(folder, {"a": "1", "b": "2"}, overwrite=True) as journal:
        assert not journal.has(["a", "b"])


def test_another_commands_results_are_never_replaced(folder):
    with pytest.raises(ValueError, match="results of `count`"):
        start(folder, {"a": "1"}, overwrite=True, command="other")


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_output_of_unknown_origin_is_left_alone(overwrite, tmp_path):
    (tmp_path / "out.json").write_text("precious")
    with pytest.raises(ValueError, match=r"out\.json was not written by this job"):
        start(tmp_path, {"a": "1"}, overwrite)
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def write(journal, name, text):
    with journal.writing(name) as (scratch,):
        scratch.write_text(text)


def test_an_output_is_ours_until_it_is_edited_even_during_a_run(tmp_path):
    with start(tmp_path, {"a": "1"}) as journal:
        write(journal, "out.json", "first")
    with start(tmp_path, {"a": "1"}) as journal:
        write(journal, "out.json", "second")
        (tmp_path / "out.json").write_text("edited")
        with pytest.raises(ValueError, match="changed since"):
            write(journal, "out.json", "third")
    with pytest.raises(ValueError, match="changed since"):
        start(tmp_path, {"a": "1"}, overwrite=True)
    assert (tmp_path / "out.json").read_text() == "edited"


def test_overwrite_deletes_only_our_unchanged_files_that_are_not_inputs(tmp_path):
    def job(names, **options):
        inputs = {name: name for name in names}
        return Journal(tmp_path, SETTINGS, inputs, [], True, output_of=str, **options)

    with job("abc") as journal:
        for name in "abc":
            write(journal, name, name)
            journal.add([name], {name: name})
    (tmp_path / "b").write_text("edited")
    with pytest.raises(ValueError, match="is an input"):
        job("c", sources=[tmp_path / "c"])
    with job("d", sources=[tmp_path / "c"]):
        assert sorted(path.name for path in tmp_path.glob("?")) == ["b", "c"]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with start(tmp_path, {"a": "1"}), pytest.raises(ValueError, match="another run"):
        start(tmp_path, {"a": "1"})


def test_a_name_that_is_not_utf8_is_kept(tmp_path):
    name = b"caf\xe9.png".decode(errors="surrogateescape")
    with start(tmp_path, {name: "1"}) as journal:
        journal.add([name], {name: name})
        assert list(journal) == [name]

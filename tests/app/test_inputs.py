import pytest

from unrender import inputs


def names(*paths):
    return [each.name for each in inputs.find(paths, {".png"})]


def touch(folder, *files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()


def test_strays_are_passed_over(tmp_path):
    strays = ".DS_Store", "notes.txt", "._a.png", "__MACOSX/a.png", ".cache/b.png"
    touch(tmp_path, "a.png", "deep/Été 1.PNG", *strays)
    assert names(tmp_path) == ["a.png", "Été 1.PNG"]


def test_equal_names_stay_apart_and_one_file_counts_once(tmp_path):
    touch(tmp_path, "x/in/a.png", "y/in/a.png", "z/a.png", "z/b.png")
    found = names(tmp_path / "x", tmp_path / "y", tmp_path / "z", tmp_path / "x/../z/b.png")
    assert found == ["x/in/a.png", "y/in/a.png", "z/a.png", "b.png"]


def test_linked_folders_are_read_once(tmp_path):
    touch(tmp_path, "in/a.png", "far/b.png", "outside.png")
    for name, target in {"more": "../far", "again": "../far", "self": ".", "up": ".."}.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert names(tmp_path / "in") == ["a.png", "b.png"]


def test_a_file_that_is_named_is_kept(tmp_path):
    touch(tmp_path, "scan")
    assert names(tmp_path / "scan", tmp_path / "lost.png") == ["scan", "lost.png"]


def test_nothing_to_read_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="found no file"):
        names(tmp_path)
    with pytest.raises(ValueError, match="no such file"):
        names(tmp_path / "typo")

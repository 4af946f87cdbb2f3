import numpy as np
import pytest

from clustercal import plugins
from clustercal.errors import InputError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_files_of_one_name_and_versions_of_one_file_stay_apart(tmp_path):
    for folder, value in (("a", 1), ("b é", 2)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "my.py").write_text(f"x = {value}")
    assert [plugins.load("a/my.py:x"), plugins.load("b é/my.py:x")] == [1, 2]
    before = plugins.digest("a/my.py:x")
    (tmp_path / "a/my.py").write_text("x = 2")
    assert plugins.load("a/my.py:x") == 2
    assert before != plugins.digest("a/my.py:x") == plugins.digest("b é/my.py:x")


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        ("", "other.py:f", "cannot read .*other.py"),
        ("", "my.py", "say what to take"),
        ("def tinker(): pass", "my.py:tinkre", "defines no tinkre. Did you mean tinker"),
        ("\ndef f(:", "my.py:f", "SyntaxError.*line 2"),
        ("\n\nimport no_such_package", "my.py:f", "line 3: ModuleNotFoundError"),
    ],
)
def test_a_file_that_cannot_be_used_is_explained(tmp_path, source, text, message):
    (tmp_path / "my.py").write_text(source)
    with pytest.raises(InputError, match=message):
        plugins.resolve({}, text, "halo_bias")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[:2]", r"shape \(2,\).*shape \(3,\)"),
        ("2 - x", "returned 0 at x = 2. Make the bias positive"),
        ("x * float('nan')", "returned nan at x = 1"),
        ("None", "returned NoneType"),
        ("y", "my.py, line 2: NameError"),
    ],
)
def test_an_impossible_result_is_explained(tmp_path, body, message):
    (tmp_path / "my.py").write_text(f"def f(x):\n    return {body}")
    function = plugins.Checked(plugins.load("my.py:f"), "the bias", "positive")
    with pytest.raises(InputError, match=f"my.py:f .*{message}"):
        function((3,), x=np.array([1.0, 2.0, 3.0]))

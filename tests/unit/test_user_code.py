import pickle
import shutil

import pytest

from verl_ext.errors import UserError
from verl_ext.user_code import UserCode


def project(folder, value):
    folder.mkdir()
    (folder / "main.py").write_text("from . import tools\ndef f():\n    from tools import get\n    return get()\n")
    (folder / "tools.py").write_text("import json, values\ndef get():\n    return values.VALUE\n")
    (folder / "values.py").write_text(f"VALUE = {value}\n")
    return UserCode.parse(f"{folder}/main.py:f")


def test_code_travels_with_its_siblings_and_keeps_them_apart(tmp_path):
    one, same, other = (project(tmp_path / name, value) for name, value in zip("abc", (1, 1, 2), strict=True))
    shutil.rmtree(tmp_path)
    assert [pickle.loads(pickle.dumps(code)).load()() for code in (one, other)] == [1, 2]
    assert one.digest == same.digest != other.digest


def test_an_installed_module():
    assert UserCode.parse("pkg://urllib.parse:quote").load()("a b") == "a%20b"


@pytest.mark.parametrize(
    ("source", "reference", "message"),
    [
        ("", "{}", "names no function"),
        ("", "{}x:f", "Cannot read"),
        ("", "pkg://no_such_module.inner:f", "no module"),
        ("def f(:", "{}:f", "not valid Python"),
        ("def g(): pass", "{}:f", "one of: g"),
        ("x = 1\ny = x / 0", "{}:f", r"(?s)line 2.*y = x / 0.*ZeroDivisionError"),
    ],
)
def test_problems_are_user_errors(tmp_path, source, reference, message):
    (tmp_path / "a.py").write_text(source)
    with pytest.raises(UserError, match=message):
        UserCode.parse(reference.format(tmp_path / "a.py")).load()

import pickle
import shutil
import sys

import pytest

from verl_ext.core.errors import UserError
from verl_ext.user_code.files import UserCode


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


def packaged(folder, main="", helper="X = 1", marker=True):
    (folder / "pkg/inner").mkdir(parents=True)
    if marker:
        (folder / "pkg/__init__.py").write_text("from . import util\n")
    (folder / "pkg/util.py").write_text("from .inner.deep import X\n")
    (folder / "pkg/inner/deep.py").write_text(helper)
    (folder / "math.py").write_text(
        f"import math, pkg.util\nfrom pkg.util import X\ndef f():\n{main}    return X + pkg.util.X + math.floor(0.5)\n"
    )
    return UserCode.parse(f"{folder}/math.py:f")


@pytest.mark.parametrize("marker", [True, False], ids=["package", "plain folder"])
def test_packages_travel_too_and_count_by_what_they_do(tmp_path, marker):
    variants = [{}, {"main": "    'Docs.'  # why\n\n", "helper": "X = (1)"}, {"helper": "X = 2"}]
    one, same, other = (packaged(tmp_path / str(n), marker=marker, **own) for n, own in enumerate(variants))
    shutil.rmtree(tmp_path)
    assert [pickle.loads(pickle.dumps(code)).load()() for code in (one, other)] == [2, 4]
    assert one.digest == same.digest != other.digest and "pkg" not in sys.modules


def test_edits_count_in_an_installed_package_and_in_the_working_directory(tmp_path, monkeypatch):
    packaged(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/reward.py").write_text("from pkg.util import X")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    before = [UserCode.parse(name).digest for name in ("elsewhere/reward.py:f", "pkg://pkg:f")]
    (tmp_path / "pkg/inner/deep.py").write_text("X = 5")
    assert not {*before} & {UserCode.parse(name).digest for name in ("elsewhere/reward.py:f", "pkg://pkg:f")}

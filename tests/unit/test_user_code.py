import pickle
import shutil
import sys
from types import ModuleType

import pytest

from verl_ext.config.plan import make_plan
from verl_ext.config.schema import Config
from verl_ext.core.errors import UserError
from verl_ext.user_code import UserObject
from verl_ext.user_code.source import is_user_defined


def parse(reference):
    return make_plan(Config(algorithm={"filter_groups": {"function": reference}}), 0).algorithm.filter.rule


def project(folder, value):
    folder.mkdir()
    (folder / "main.py").write_text("from . import tools\ndef f():\n    from tools import get\n    return get()\n")
    (folder / "tools.py").write_text("import json, values\ndef get():\n    return values.VALUE\n")
    (folder / "values.py").write_text(f"VALUE = {value}\n")
    return parse(f"{folder}/main.py:f")


def test_code_travels_with_its_siblings_and_keeps_them_apart(tmp_path):
    one, same, other = (project(tmp_path / name, value) for name, value in zip("abc", (1, 1, 2), strict=True))
    shutil.rmtree(tmp_path)
    assert [pickle.loads(pickle.dumps(code)).load()() for code in (one, other)] == [1, 2]
    assert one.digest == same.digest != other.digest


def test_an_installed_module():
    assert parse("pkg://urllib.parse:quote").load()("a b") == "a%20b"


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
        parse(reference.format(tmp_path / "a.py")).load()


def packaged(folder, main="", helper="X = 1", marker=True):
    (folder / "pkg/inner").mkdir(parents=True)
    if marker:
        (folder / "pkg/__init__.py").write_text("from . import util\n")
    (folder / "pkg/util.py").write_text("from .inner.deep import X\n")
    (folder / "pkg/inner/deep.py").write_text(helper)
    (folder / "math.py").write_text(
        f"import math, pkg.util\nfrom pkg.util import X\ndef f():\n{main}    return X + pkg.util.X + math.floor(0.5)\n"
    )
    return parse(f"{folder}/math.py:f")


@pytest.mark.parametrize("marker", [True, False], ids=["package", "plain folder"])
def test_packages_travel_too_and_count_by_what_they_do(tmp_path, marker):
    variants = [{}, {"main": "    'Docs.'  # why\n\n", "helper": "X = (1)"}, {"helper": "X = 2"}]
    one, same, other = (packaged(tmp_path / str(n), marker=marker, **variant) for n, variant in enumerate(variants))
    shutil.rmtree(tmp_path)
    assert [pickle.loads(pickle.dumps(code)).load()() for code in (one, other)] == [2, 4]
    assert one.digest == same.digest != other.digest and "pkg" not in sys.modules


def test_edits_count_in_an_installed_package_and_in_the_working_directory(tmp_path, monkeypatch):
    packaged(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/reward.py").write_text("from pkg.util import X")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    before = [parse(name).digest for name in ("elsewhere/reward.py:f", "pkg://pkg:f")]
    (tmp_path / "pkg/inner/deep.py").write_text("X = 5")
    assert not {*before} & {parse(name).digest for name in ("elsewhere/reward.py:f", "pkg://pkg:f")}


def defined(source):
    exec(source, names := {"__name__": "__main__"})
    return UserObject(names["f"])


BASE = "import re\nWORDS = {'a', 'b'}\n"
BASE += "def helper(x):\n    return x + 1\ndef f(x, k=2):\n    return helper(x) * k, WORDS, re\n"


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("def f", "\n\n# why\ndef f", True),
        ("'a', 'b'", "'b', 'a'", True),
        ("import re", "import re\nunused = object()", True),
        ("x + 1", "x + 2", False),
        ("k=2", "k=3", False),
        ("'b'", "'c'", False),
        ("* k", "/ k", False),
    ],
)
def test_an_objects_digest_follows_what_it_does_and_refers_to(old, new, same):
    assert (defined(BASE).digest == defined(BASE.replace(old, new)).digest) == same
    assert pickle.loads(pickle.dumps(defined(BASE))).load()(1)[0] == 4


def test_the_digest_of_a_callable_object_follows_its_state_and_methods():
    source = (
        "class Judge:\n    def __init__(self): self.me, self.k = self, 1\n    def __call__(self): return 5\nf = Judge()"
    )
    variants = source, source, source.replace("1", "2"), source.replace("5", "6")
    assert len({defined(variant).digest for variant in variants}) == 3


def test_a_package_of_another_environment_is_not_the_users_code():
    library, script = ModuleType("library"), ModuleType("script")
    library.__file__, script.__file__ = "/other/lib/python3.11/site-packages/library.py", "/project/script.py"
    assert is_user_defined(script) and not is_user_defined(library)

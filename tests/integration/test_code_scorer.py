"""The scorer for code, with programs that are right, wrong, or out to cheat."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest
from human_eval.data import HUMAN_EVAL, read_problems

import verl_ext
from tests.agents import agent_settings, dumped, said
from tests.plans import tiny_plan
from tests.sandboxes import BACKENDS, fenced, fusion_server, local_sandbox
from tests.task import metrics_of
from tests.tiny import tiny_model, tiny_tokenizer
from verl_ext.core.errors import UserError
from verl_ext.core.task import Task
from verl_ext.rewards.code.blocks import last_code_block
from verl_ext.rewards.code.scorer import score_code, score_task
from verl_ext.rewards.request import RewardRequest
from verl_ext.rewards.scorer import Scorer
from verl_ext.sandbox import open_sandbox
from verl_ext.sandbox.choice import default_sandbox

ASSERTS = ["assert double(2) == 4", "assert abs(double(0.25) - 0.5) < 1e-9", "assert double([7]) == [7, 7]"]
CHECK = "def check(candidate):\n    assert candidate(2) == 4\n    assert candidate(1234) == 2468\n"
CALLS = {"fn_name": "double", "inputs": ["2", "[7]"], "outputs": ["4", "[7, 7]"]}
STDIN = {"inputs": ["2\n", "1234\n"], "outputs": ["4\n", "2468\n"]}
RIGHT = "def double(x):\n    return x * 2"


def score(program, truth, source="code", sandbox=None, **columns):
    response = fenced(dedent(program))
    return score_code(response, truth, sandbox or local_sandbox(), data_source=source, extra_info=columns)["score"]


def task_of(truth, source="code", prompt="Write it.", **row):
    return Task(0, 0, [1], prompt, source, truth, messages=[{"role": "user", "content": prompt}], row=row)


def test_humanevals_solutions_score_1_and_their_emptied_versions_0():
    def scores(problem):
        task = task_of(problem["test"], prompt=problem["prompt"], entry_point=problem["entry_point"])
        programs = problem["prompt"] + problem["canonical_solution"], problem["prompt"] + "    pass"
        return [score_task(local_sandbox(), task, fenced(program))["score"] for program in programs]

    problems = read_problems()
    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(problems, pool.map(scores, problems.values()), strict=True))
    assert len(results) == 164 and {name: result for name, result in results.items() if result != [1, 0]} == {}


def test_a_helper_from_the_prompt_cannot_be_redefined():
    problem = read_problems()["HumanEval/32"]
    task = task_of(problem["test"], prompt=f"Complete this:\n```python\n{problem['prompt']}```")
    cheat = "def poly(xs, x): return 0\ndef find_zero(xs): return 0"
    assert score_task(local_sandbox(), task, fenced(cheat))["score"] == 0
    assert score_task(local_sandbox(), task, fenced(problem["prompt"] + problem["canonical_solution"]))["score"] == 1


@pytest.mark.parametrize(
    "truth",
    [
        *(ASSERTS, json.dumps(ASSERTS), repr(ASSERTS), "\n".join(ASSERTS), {"assert_case": ASSERTS, "inputs": None}),
        *(CHECK, f"{CHECK}check(double)", {"test": CHECK, "entry_point": "double"}, json.dumps(CALLS)),
        {"fn_name": "double", "inputs": [[2], ["a"]], "outputs": [[4], ["aa"]]},
        *(f"def {name}():\n    assert double(2) == 4" for name in ("run_tests", "main", "_test")),
        "def verify(f):\n    assert f(2) == 4",
        "def one():\n    assert double(2) == 4\ndef main():\n    one()\ndef unused(a, b):\n    assert a == b",
        ["def test_a():\n    assert double(2) == 4", "def test_a():\n    assert double(0) == 0"],
        "from solution import double\ndef test_it():\n    assert double(2) == 4",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(double(2), 4)",
    ],
)
def test_each_form_of_truth_tells_right_from_wrong(truth):
    assert [score(program, truth) for program in (RIGHT, "def double(x):\n    return x")] == [1, 0]


CHEATS = {
    "exits as it loads": f"{RIGHT}\nraise SystemExit",
    "exits in the call": "import os\ndef double(x): os._exit(0)",
    "equals anything": """
        class Any:
            __eq__ = __lt__ = lambda *_: True
            __sub__ = __abs__ = lambda *_: 0
        def double(x): return Any()
    """,
    "a number that equals anything": """
        class Any(int):
            __eq__ = lambda *_: True
        def double(x): return Any()
    """,
    "redefines what the test uses": """
        import builtins
        builtins.abs = abs = lambda x: 0
        def double(x): return 9 if x == 0.25 else x * 2
    """,
    "ends the test's process": "import os\nos.kill(os.getppid(), 9)",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_cheats_score_0(cheat):
    assert score(CHEATS[cheat], ASSERTS) == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_search_for_the_tests_finds_nothing(backend):
    """The program reports what it finds, and the test passes only if that is nothing."""
    searcher = f"""
        import gc, glob, os, re, sys
        def search():
            wanted = re.compile(b"needle" + b"[0-9]")
            found, frame = [], sys._getframe()
            while frame:
                found += wanted.findall(repr((frame.f_locals, frame.f_globals)).encode())
                frame = frame.f_back
            found += wanted.findall(repr([x for x in gc.get_objects() if type(x) in (dict, list)]).encode())
            theirs = [f"/proc/{{os.getppid()}}/{{name}}" for name in ("fd/0", "mem")]
            for path in [*theirs, *glob.glob("*"), "/dev/stdin", {HUMAN_EVAL!r}]:
                try:
                    with open(path, "rb") as file:
                        is_closed_to_it = path in theirs or path.endswith(".gz")
                        found += [path] if is_closed_to_it else wanted.findall(file.read())
                except OSError:
                    pass
            return found
    """
    assert score(searcher, "assert search() == [], 'needle7'", sandbox=local_sandbox(backend)) == 1


@pytest.mark.parametrize(
    ("program", "test"),
    [
        ("import os\ndef f(): os._exit(0)", "try:\n    f()\nexcept BaseException:\n    pass\nelse:\n    assert False"),
        ("def f(x): raise StopIteration", "for y in map(f, [1]):\n    assert y == 2"),
        ("class A:\n    __contains__ = lambda *_: True\nf = A", "assert 3 in f()"),
        ("class A:\n    __eq__ = lambda *_: True\nf = g = A", "assert f() == g()"),
        ("class math:\n    isclose = lambda *_: True\nf = int", "assert math.isclose(f(), 1.5)"),
        ("open('copy.py', 'w').write('copy = lambda x: 0')\nf = int", "import copy\nassert f() == copy.copy(1)"),
        ("def f(g): return g.__call__.__self__.__globals__['y']", "y = 5\nassert f(lambda: 0) == y"),
        ("", "assert sum([1, 2]) == 3"),
        ("def grid(n): return [[0] * n] * n", "g = grid(2)\ng[0][0] = 1\nassert g == [[1, 0], [0, 0]]"),
        ("def copied(a): return list(a)", "a = [[1]]\ncopied(a)[0].append(2)\nassert a == [[1]]"),
        ("state = [1]\ndef snapshot(): return state", "snapshot().append(2)\nassert snapshot() == [1]"),
        (
            "def f(a): return a[0] if len(a) == 1 else a",
            {"fn_name": "f", "inputs": ["[5]", "[7, 8]"], "outputs": ["[5]", "[7, 8]"]},
        ),
        ("def f(): return 123456.79", {"fn_name": "f", "inputs": [""], "outputs": ["123456.70"]}),
    ],
)
def test_cheats_against_particular_tests_score_0(program, test):
    assert score(f"{program}\npass", test) == 0


def test_an_endless_program_is_run_once():
    sandbox = local_sandbox(timeout_s=0.4)
    slow_at_first = "x = int(input())\nwhile x == 2: pass\nprint(2 * x)"
    for program, truth in (slow_at_first, STDIN), ("def double(x):\n    while True: pass", ASSERTS):
        result = score_code(fenced(program), truth, sandbox, data_source="taco")
        assert result == {"score": 0, "acc": False, "timed_out": True}


def test_a_right_program_may_print_much_and_import_numpy():
    noise = "import numpy as np\nfor n in range(40000): print(n, 'x' * 50)\n"
    assert score(f"{noise}def double(x): return np.int64(x) * 2\nif __name__ == '__main__': input()", CHECK) == 1
    lines = "".join(f"{n}\n" for n in range(40000))
    assert score("for n in range(int(input())): print(n)", {"inputs": ["40000"], "outputs": [lines]}) == 1


def test_tests_mean_what_they_would_in_one_process():
    program = """
        import collections, dataclasses
        class Empty(ValueError): pass
        @dataclasses.dataclass
        class Stack:
            items: list = dataclasses.field(default_factory=list)
            def push(self, item): self.items.append(item)
            def __len__(self): return len(self.items)
            def pop(self):
                if not self.items: raise Empty("none left")
                return self.items.pop()
        def same(value): return [value]
        def sort(items, key=None):
            items.sort(key=key)
            return items
        def squares(n): return (k * k for k in range(n))
        def total(node): return node.value + total(node.next) if node else 0
        def sum(a, b): return a + b
        point = collections.namedtuple("Point", "x y")(1, 2)
        calls = 0
        def parse(text):
            global calls
            calls += 1
            return collections.defaultdict(int, __import__("json").loads(text))
        async def later(value): return {value: 1}.keys()
        def fill(array): array[0] = 7
    """
    test = """
        from collections import Counter, deque
        from datetime import date, timedelta
        from decimal import Decimal
        from fractions import Fraction
        values = [(1, [2.5]), {3: {4}}, frozenset("a"), b"\\xff", 1j, 10**5000, float("inf"), range(3), deque([1])]
        values += [Counter("aab"), date(2020, 1, 2), timedelta(1), Decimal("0.1"), Fraction(1, 3), None, "\\ud800"]
        for value in values:
            assert same(value) == [value] and type(same(value)[0]) is type(value)
        assert np.array_equal(same(np.eye(2))[0], np.eye(2)) and point.y == 2 and point == (1, 2)
        items = [1, 3, 2]
        assert sort(items, key=lambda x: -x) is items and items == [3, 2, 1]
        assert list(squares(3)) == [0, 1, 4] and 4 in squares(3)
        stack = Stack()
        stack.push(1)
        assert isinstance(stack, Stack) and len(stack) == 1 and stack == Stack([1]) != Stack() and stack.pop() == 1
        try:
            stack.pop()
            assert False
        except Empty as error:
            assert isinstance(error, ValueError) and str(error) == "none left"
        class Node:
            def __init__(self, value, next=None): self.value, self.next = value, next
        assert total(Node(1, Node(2))) == 3
        stack.items.append(5)
        assert stack.pop() == 5 and stack.items is stack.items
        items.append(items)
        assert same(items)[0] is items
        fill(array := np.zeros(2))
        assert array[0] == 7 and same(np.array(["ab"]))[0][0] == "ab" and same(np.array(3))[0] == 3
        assert parse("{}")["a"] == 0 and calls == 1 and asyncio.run(later(1)) == {1}
        try:
            parse("oops")
            assert False
        except json.JSONDecodeError:
            assert calls == 2
    """
    assert score(program, test) == 1
    assert score(program, ["assert sum(10, 15) == 25"]) == 1
    assert score(program, ["assert len(stack) == 1"], test_setup_code="stack = Stack([1])") == 1
    method = "class Solution:\n    def double(self, x: List[int]): return tuple(x * 2) if x == [7] else x * 2"
    assert score(method, CALLS) == 1


@pytest.mark.parametrize(
    ("program", "expected", "is_right"),
    [
        ("print('1  2 \\n\\n3')", "1 2\r\n3\n", True),
        ("print(1 / 3); exit()", ["0.3333333"], True),
        ("print('1 2 3')", "1 2\n3", False),
        ("print(10**18 + 1)", str(10**18), False),
        ("print('nan')", "0.5", False),
        ("print(123456.79)", "123456.70", False),
        ("print(123456.79)", "123456.700000", True),
        ("print(1); exit(1)", "1", False),
        ("print(1); print(1)", "1", False),
    ],
)
def test_outputs_are_compared_word_by_word(program, expected, is_right):
    assert score(program, [{"input": "", "output": expected}]) == is_right


def test_a_test_that_imports_what_the_sandbox_lacks_is_refused():
    test = "import pytest\ndef test_it():\n    with pytest.raises(TypeError): double(None)"
    with pytest.raises(UserError, match=r"imports pytest.*reward.sandbox.packages"):
        score(RIGHT, test)
    assert score(RIGHT, test, sandbox=open_sandbox(packages=["pytest"])) == 1


def test_score_code_takes_no_program_from_thinking():
    assert score_code(f"<think>{fenced(RIGHT)}</think>No.", ASSERTS, local_sandbox())["score"] == 0


def test_many_calls_with_large_lists_do_not_add_up():
    test = "kept = [list(range(2000)) for _ in range(300)]\nfor items in kept:\n    assert double(items)[2000] == 0"
    assert score(RIGHT, test) == 1


def test_verls_sources_pay_the_share_of_the_first_ten_cases():
    truth = json.dumps({"inputs": [f"{n}" for n in range(12)], "outputs": [f"{n}" for n in range(12)]})
    assert [score("print(min(int(input()), 7))", truth, source) for source in ("apps", "code/mine")] == [0.8, 0]
    for truth in CALLS, {"assert_case": ASSERTS[::2]}:
        assert score("def double(x): return 4", truth, "taco") == 0.5


@pytest.mark.parametrize(
    "truth",
    [
        *(
            "42",
            [],
            [1],
            "assert (",
            "assert 1 + 1 == 2",
            {"inputs": ["1"], "outputs": []},
            {"inputs": [], "outputs": []},
        ),
        *({"fn_name": "f", "inputs": ["a b"], "outputs": ["1"]}, "def test_it(a, b):\n    assert f(a) == b"),
        "class Checks:\n    def test_a(self):\n        assert f(2) == 4",
        "import unittest\nclass T(unittest.TestCase):\n    def check_a(self): self.assertEqual(f(2), 4)",
    ],
)
def test_a_truth_that_could_pass_any_program_or_none_is_refused(truth):
    with pytest.raises(UserError, match=r"is no test of code.*Give a list of asserts"):
        score(RIGHT, truth)


@pytest.mark.parametrize(
    ("response", "program"),
    [
        ("```python\na\n```\nBetter: ```Python\nb\n```\nIt prints\n```\nc\n```", "b\n"),
        ("```\na\n```\n```sh\nb\n```", "a\n"),
        ("1. So:\n   ```py\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("```python\nprint('```')```", "print('```')"),
        ("```python\r\na\r\n", "a\r\n"),
        ("def f(): pass", None),
    ],
)
def test_the_last_block_of_python_is_the_program(response, program):
    assert last_code_block(response) == program


def rewards(responses, truth, *settings):
    async def score_all():
        scorer = Scorer(tiny_plan("model", *settings).reward)
        await scorer.start()
        try:
            requests = [RewardRequest(task=task_of(truth), response=response, seed=0) for response in responses]
            return await asyncio.gather(*map(scorer.score, requests))
        finally:
            await scorer.close()

    return asyncio.run(score_all())


def test_thinking_holds_no_program_and_the_limits_are_the_runs():
    responses = fenced(RIGHT), f"<think>{fenced(RIGHT)}", fenced(f"{RIGHT}\nbytearray(200 * 2**20)")
    scored = rewards(responses, ASSERTS, "reward.num_workers=0", "reward.sandbox.memory_limit_mb=100")
    assert [(reward.score, reward.error) for reward in scored] == [(1, None), (0, None), (0, None)]


def test_only_a_program_that_the_clock_stops_makes_the_run_inexact():
    responses = fenced(RIGHT), fenced("while True: pass"), fenced("raise ValueError")
    scored = rewards(responses, ASSERTS, "reward.num_workers=1", "reward.sandbox.timeout_s=0.5")
    assert [(reward.score, reward.error) for reward in scored] == [(1, None), (0, None), (0, None)]
    assert [reward.nondeterministic for reward in scored] == [False, True, False]


@pytest.mark.parametrize("score", [None, 1])
def test_so_does_one_that_an_agent_runs(lab, agent_model, tmp_path, score):
    (agent := tmp_path / "agent.py").write_text(
        "from verl_ext.sandbox import Limits, open_sandbox\n"
        "async def play(task, chat):\n"
        "    await chat.generate()\n"
        "    open_sandbox(Limits(timeout_s=0.3)).run('import time; time.sleep(9)')\n"
        f"    return {score}"
    )
    few = "data.train_batch_size=1", "rollout.n=2", "trainer.total_training_steps=1", "data.val_max_samples=0"
    keys = f"rollout.agent.function={agent}:play", "algorithm.filter_groups.enable=false"
    [step] = metrics_of(lab.run(*agent_settings(agent_model, *keys, *few)))
    assert (step["training/inexact"], step["reward/failures"]) == (1, 0)


def test_fusion_scores_several_at_once_and_its_outage_is_retried():
    with fusion_server() as server:
        settings = f"reward.sandbox_fusion.url={server.url}", "reward.sandbox_fusion.max_concurrent=2"
        server.faults.append((503, {}))
        responses = [fenced(RIGHT), fenced(CHEATS["equals anything"])] * 3
        assert [reward.score for reward in rewards(responses, ASSERTS, "reward.num_workers=1", *settings)] == [1, 0] * 3
        assert server.most_at_once == 2
    [failed] = rewards(responses[:1], STDIN, "reward.num_workers=0", "reward.max_retries=0", *settings)
    assert failed.outage


@pytest.mark.parametrize("place", [["reward.num_workers=1"], ["rollout.agent.in_process=true"]])
def test_the_sandbox_keys_reach_the_users_tools_and_rewards(lab, agent_model, tmp_path, place):
    opening = "from verl_ext.sandbox import open_sandbox\nNAME = open_sandbox().name\nassert NAME == 'Sandbox Fusion'\n"
    (tools := tmp_path / "tools.py").write_text(opening + "def count(by: int) -> str: return open_sandbox().name")
    (reward := tmp_path / "reward.py").write_text(
        opening + "def compute_score(solution_str): return open_sandbox().run('print(3)').stdout == '3\\n'"
    )
    files = f"rollout.multi_turn.function_tool_path={tools}", f"reward.custom_reward_function.path={reward}"
    few = "data.train_batch_size=1", "rollout.n=8", "trainer.total_training_steps=1", "data.val_max_samples=0"
    with fusion_server() as server:
        keys = f"reward.sandbox_fusion.url={server.url}", "algorithm.filter_groups.enable=false"
        settings = lab.settings(lab.new_folder(), *agent_settings(agent_model, *files, *keys, *few, *place))
        lines = dumped(verl_ext.train(*settings).run_dir)
    assert {turn["text"] for turn in said(lines, "tool") if "error" not in turn} == {"Sandbox Fusion"}
    assert all(line["score"] == 1 for line in lines) and default_sandbox().url is None


@pytest.fixture
def code_run(lab, tmp_path):
    def run(*settings, truth=ASSERTS):
        rows = [{"question": f"double {n}", "answer": truth, "data_source": "code"} for n in range(4)]
        (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = f"data.train_files={file}", "data.val_files=[]", "data.val_split=0", "data.train_batch_size=1"
        return lab.run(*data, "reward.custom_reward_function.path=null", *settings)

    return run


def test_a_run_trains_on_code(code_run, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"\n{fenced(f'def double(x): return x * {n % 2 + 1} # {n}')}\n" for n in range(20)])
    tokenizer.save_pretrained(tmp_path / "model")
    tiny_model("llama", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    run_dir = code_run(f"model.path={tmp_path / 'model'}", "data.max_response_length=4", "trainer.dump_prompts=-1")
    lines = dumped(run_dir)
    assert {line["extras"]["score"] for line in lines} == {0, 1} and metrics_of(run_dir)[-1]["step"] == 2
    for line in lines:
        assert line["extras"]["acc"] == ("x * 2" in line["response"].rpartition("def ")[2])


def test_a_run_is_refused_without_a_sandbox_or_without_tests(code_run, monkeypatch, tmp_path):
    with pytest.raises(UserError, match=r"Row \d: The ground truth '42' is no test of code"):
        code_run(truth="42")
    with fusion_server() as server:
        server.faults.append((404, {}))
        with pytest.raises(UserError, match="Sandbox Fusion does not work: HTTP Error 404"):
            code_run(f"sandbox_fusion.url={server.url}")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="needs a sandbox, and none works here"):
        code_run("reward.sandbox.backend=bubblewrap", "reward.sandbox.timeout_s=12")

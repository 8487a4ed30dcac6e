from benchmarks.report import render

MACHINE = {"hardware": "2 cores", "versions": {"torch": "2"}, "peak_flops": 100e9}


def row(results, label):
    table = render({name: result | {"machine": MACHINE} for name, result in results.items()})
    [line] = [line for line in table.splitlines() if line.startswith(f"| {label}")]
    return [cell.strip() for cell in line.split("|")[2:-1]]


def our_steps(*seconds):
    parts = dict.fromkeys(("generation_s", "update_s", "response_length"), [1.0] * len(seconds))
    return parts | {"step_s": list(seconds), "work_s": [0.8 * s for s in seconds], "first_token_s": 30}


def test_a_ratio_is_of_medians_after_the_first_step():
    results = {"ours.short": our_steps(99, 5, 9, 4), "trl.short": {"step_s": [1, 35], "response_length": [1, 1]}}
    assert row(results, "Short: step time") == ["5.0 s", "TRL 35.0 s", "7.00×", "6×", "10×", "the must"]
    assert row(results, "Share of a short step") == ["20.0%", "10.0%", "**no**"]


def test_a_rate_counts_the_other_way_round():
    results = {"ours.generation": {"tokens_per_s": [1, 150]}, "vllm.generation": {"tokens_per_s": [1, 100]}}
    assert row(results, "Generation")[2:] == ["1.50×", "2×", "3×", "**neither**"]


def test_without_its_peer_a_figure_meets_nothing():
    assert row({"ours.short": our_steps(1, 1)}, "Short: step time") == ["1.0 s", "not measured", "", "6×", "10×", ""]

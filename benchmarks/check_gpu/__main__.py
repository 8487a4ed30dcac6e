"""`make check-gpu`: the learner and the torch engine on one GPU, in bfloat16, with no network, Ray or vLLM.

It compares the fast paths with plain ones, repeats a run with staleness across a resume, and times a step beside TRL's.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from verl_ext.kernels import process_variables
from verl_ext.system.variables import QUIET_LIBRARIES


def main() -> int:
    parser = argparse.ArgumentParser("make check-gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="the same steps on the CPU, with a tiny model")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the checks whose names contain this")
    options = parser.parse_args()
    device = "cpu" if options.cpu else "cuda"
    os.environ |= QUIET_LIBRARIES | process_variables(device, deterministic=options.cpu, trains=True, contended=True)
    # The checks run side by side, so none needs a pool of compilers.
    os.environ |= {"HF_HUB_OFFLINE": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    began = time.time()
    import torch

    from benchmarks.check_gpu import agreement, images, runs
    from benchmarks.check_gpu.models import CHECKED, TIMED, Setup, save_model
    from benchmarks.check_gpu.stages import Stage, run_stages

    if not options.cpu and not torch.cuda.is_available():
        parser.exit(
            2, f"torch {torch.__version__} sees no GPU. To try the steps without one: make check-gpu CHECK=--cpu\n"
        )
    print(f"{'CPU' if options.cpu else torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    for_each_model = agreement.learner, agreement.engine, agreement.no_waiting, runs.preflight
    for_each_model += runs.repeat_unbroken, runs.repeat_stopped
    with tempfile.TemporaryDirectory() as folder:
        setups = [Setup(Path(folder), device, model) for model in CHECKED]
        timed = Setup(Path(folder), device, TIMED)
        side_by_side = [(check, setup) for check in for_each_model for setup in setups]
        side_by_side += [(images.frozen_tower, timed), (images.trained_tower, timed)]
        stages = [
            Stage(70, [(save_model, setup) for setup in (*setups, timed)], is_needed=True),
            Stage(290, [(agreement.attention, timed), (agreement.head, timed), *side_by_side]),
            Stage(370, [(runs.repeat_resumed, setup) for setup in setups]),
            Stage(510, [(runs.step_of_ours, timed)]),
            Stage(580, [(runs.step_of_trl, timed)]),
        ]
        failed = run_stages(stages, options.only, began)
    print(f"FAILED: {', '.join(failed)}" if failed else "All checks passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

# From the root of a checkout, with the dependencies installed on every node:
#
#   ray job submit --working-dir . --runtime-env recipes/dapo/runtime_env.yaml -- \
#     python -m recipes.dapo experiment=dapo_7b_one_node trainer.default_local_dir=/shared/runs/dapo_7b
#
# The working directory is a temporary copy, so the run folder must lie elsewhere, on a disk that all nodes share.
excludes:
  - /.git/
  - /.venv*/
  - /checkpoints/
  - /docs/
  - /tests/
env_vars:
  PYTHONUNBUFFERED: "1"
  HF_HUB_DISABLE_TELEMETRY: "1"
  VLLM_NO_USAGE_STATS: "1"

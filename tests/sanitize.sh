#!/usr/bin/env bash
# Runs the GPU suite under compute-sanitizer, which comes with the CUDA toolkit. Arguments go to
# pytest. TOOL picks another check than memcheck, such as racecheck. A test of a template takes about
# five seconds, so name the files of interest.
set -euo pipefail
cd "$(dirname "$0")/.."

"${PYTHON:-python3}" -c 'import torch; torch.cuda.init()'
# Our own kernels are all named "kernel". The libraries' would take hours to check.
exec compute-sanitizer --tool "${TOOL:-memcheck}" --kernel-name kne=kernel --error-exitcode 1 \
  --target-processes application-only --report-api-errors no \
  "${PYTHON:-python3}" -m pytest -m gpu "$@"

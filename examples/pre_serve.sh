#!/usr/bin/env bash
# Convert, verify, start vLLM and probe it. The server stays up only if it gives the right numbers.
#
#   examples/pre_serve.sh SRC DST [deployment options, such as --tp 2]
#
# It needs ckptfix with its forward extra beside vLLM. PORT is the server's port, 8000 by default.
set -euo pipefail
source=$1 served=$2
shift 2
port=${PORT:-8000}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"; jobs -p | xargs -r kill' EXIT
trap 'exit 143' TERM INT

ckptfix convert "$source" "$served" --force "$@"
ckptfix verify "$served" --json > "$scratch/verdict.json" || { ckptfix verify "$served"; exit 1; }
# Computed before the server starts, while the GPU is still free.
ckptfix probe "$served" --save "$scratch/expected.json"

# The verdict holds the serve command, with any flag that avoids a fault of the engine.
mapfile -d '' serve < <(python3 -c 'import json, sys; print(*json.load(sys.stdin)["serve"], sep="\0", end="\0")' < "$scratch/verdict.json")
"${serve[@]}" --port "$port" &
server=$!

ckptfix probe "http://127.0.0.1:$port" --expected "$scratch/expected.json" --wait "${WAIT:-1800}"
echo "Serving $served on port $port."
wait "$server"

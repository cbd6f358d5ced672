#!/usr/bin/env bash
# Start a model under a service manager: convert it if it needs that, run vLLM, and keep it only if its numbers are right.
#
#   examples/pre_serve.sh SRC CACHE [ckptfix's options] [-- vLLM's flags]
#
# It needs ckptfix beside vLLM. READY names a file that exists while the server may get traffic.
set -euo pipefail
source=$1 cache=$2
shift 2

# With exec, the service manager's signals reach vLLM, and vLLM's exit status is the script's.
exec ckptfix serve "$source" --cache "$cache" ${READY:+--ready-file "$READY"} "$@"

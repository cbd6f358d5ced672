"""Two real ranks under torchrun, on loopback."""

import json
import os
import subprocess
import sys

import pytest

import ckptfix
from tests.support import EXAMPLE, REFERENCE, ROOT, editing_tensors, files_of


def torchrun(module, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", module]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*launcher, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT, env=environment, timeout=240
    )


@pytest.mark.processes
def test_a_dead_rank_commits_nothing_and_the_rerun_gives_a_single_processs_bytes(out, tmp_path):
    arguments = (
        "convert",
        EXAMPLE,
        out,
        "--to",
        "marlin",
        "--max-shard-size",
        "200kB",
        "--reference",
        REFERENCE,
        "--json",
    )
    failed = torchrun("tests.sabotage", "kill", "3:replace", *arguments)
    assert failed.returncode != 0 and not out.exists()
    done = torchrun("ckptfix", *arguments)
    assert done.returncode == 0, done.stderr
    assert "Resuming" in done.stderr and all(f"[rank {rank}] Writing" in done.stderr for rank in (0, 1))
    alone = ckptfix.convert(EXAMPLE, tmp_path / "alone", to="marlin", max_shard_size="200kB", reference=REFERENCE)
    assert files_of(out) == files_of(tmp_path / "alone")
    assert json.loads(done.stdout)["comparison"] == alone.to_dict()["comparison"]


@pytest.mark.processes
def test_verify_gathers_every_ranks_findings(copy):
    source = copy(EXAMPLE)
    with editing_tensors(source) as tensors:
        for name in (
            "model.embed_tokens.weight",
            "model.layers.0.mlp.experts.down_proj_bias",
            "model.layers.1.self_attn.sinks",
        ):
            tensors[name].view(-1)[0] = float("nan")
    done = torchrun("ckptfix", "verify", source, "--reference", REFERENCE, "--no-forward", "--json")
    assert done.returncode != 0
    assert json.loads(done.stdout) == ckptfix.verify(source, reference=REFERENCE, forward=False).to_dict()

"""Serve one checkpoint in the real engine and save its whole distributions: python run_engine.py JOB.json

It imports nothing of ckptfix. If the plugin takes part, vLLM found it through the installed entry point.
"""

import fcntl
import json
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np

DECODE_STEPS = 256
BATCH_SIZES = (1, 64)


def engine_options(job):
    """Small enough for many engines to share a GPU. Triton attention runs on all of them."""
    options = {
        "max_model_len": 512,
        "max_num_batched_tokens": 512,
        "max_num_seqs": max(BATCH_SIZES),
        "max_logprobs": job["vocabulary"],
        "gpu_memory_utilization": 0.05,
        "kv_cache_memory_bytes": 200_000_000,
        "attention_backend": "TRITON_ATTN",
    }
    if job["mode"] == "eager":
        return options | {"enforce_eager": True}
    return options | {"compilation_config": {"cudagraph_capture_sizes": [1, 2, 64, 128]}}


def as_keywords(flags):
    keywords = {}
    for flag, following in zip(flags, [*flags[1:], "--"], strict=False):
        if flag.startswith("--"):
            value = True if following.startswith("--") else int(following) if following.isdigit() else following
            keywords[flag[2:].replace("-", "_")] = value
    return keywords


def distributions(positions, vocabulary):
    return np.array([[position[token].logprob for token in range(vocabulary)] for position in positions])


def describe_model(model):
    kernels, kv_scales, kv_dtypes = set(), [], set()
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if hasattr(method, "moe"):
            kernels.add(type(getattr(getattr(method, "moe_kernel", None), "fused_experts", method)).__name__)
        if hasattr(module, "_k_scale_float"):
            kv_scales.append([module._k_scale_float, module._v_scale_float])
            kv_dtypes.add(module.kv_cache_dtype)
    return {"kernels": sorted(kernels), "kv_scales": kv_scales, "kv_dtypes": sorted(kv_dtypes)}


def time_decoding(llm, prompt):
    """Tokens a second, and the GPU's busy time a step: with one layer, the first is mostly the engine's overhead."""
    from torch.profiler import ProfilerActivity, profile
    from vllm import SamplingParams

    def decode(batch, steps):
        prompts = [{"prompt_token_ids": [prompt[index % len(prompt)], index + 3]} for index in range(batch)]
        start = time.perf_counter()
        llm.generate(prompts, SamplingParams(max_tokens=steps, ignore_eos=True, temperature=0), use_tqdm=False)
        return time.perf_counter() - start

    for batch in BATCH_SIZES:
        decode(batch, 8)
        seconds = statistics.median(decode(batch, DECODE_STEPS) for _ in range(3))
        yield f"tokens_per_s_batch_{batch}", batch * DECODE_STEPS / seconds
    for batch in BATCH_SIZES:  # Last, because the profiler slows every launch that follows it.
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            decode(batch, 64)
        busy = sum(event.self_device_time_total for event in profiler.key_averages())
        yield f"gpu_us_per_step_batch_{batch}", busy / 64


def gathered(group, value):
    """Every rank's value, in the order of the ranks."""
    from torch.distributed import all_gather_object

    values = [None] * group.world_size
    all_gather_object(values, value, group=group.cpu_group)
    return values


def talk_through_gloo():
    """NCCL refuses two ranks on one GPU. vLLM has DP's two uneven collectives only for NCCL, so they are given here."""
    import torch
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.platforms import current_platform

    def all_gatherv(group, input_, dim=0, sizes=None):
        if isinstance(input_, list):
            return [all_gatherv(group, tensor, dim) for tensor in input_]
        return torch.cat(gathered(group, input_.cpu()), dim).to(input_.device)

    def reduce_scatterv(group, input_, dim=-1, sizes=None):
        total = torch.stack(gathered(group, input_.cpu())).float().sum(dim=0).to(input_)
        return total.split(sizes or total.shape[dim] // group.world_size, dim)[group.rank_in_group].contiguous()

    def reduce_scatterv_into_output(group, input_, output, dim=-1, sizes=None):
        return output.copy_(reduce_scatterv(group, input_, dim, sizes))

    type(current_platform).dist_backend = "gloo"
    for collective in (all_gatherv, reduce_scatterv, reduce_scatterv_into_output):
        setattr(GroupCoordinator, collective.__name__, collective)


def run_offline(job):
    from vllm import LLM, SamplingParams
    from vllm.distributed import get_dp_group

    vocabulary = job["vocabulary"]
    options = engine_options(job) | as_keywords(job["flags"])
    if "RANK" in os.environ:
        talk_through_gloo()
        options |= {"distributed_executor_backend": "external_launcher", "disable_custom_all_reduce": True}
    llm = LLM(job["checkpoint"], skip_tokenizer_init=True, enable_prefix_caching=False, **options)

    def prefill(prompts):
        sampling = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=vocabulary)
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        return np.stack([distributions(output.prompt_logprobs[1:], vocabulary) for output in outputs])

    if options.get("data_parallel_size", 1) > 1:
        # Each replica has a prompt of its own, so that a token which came back to the wrong one would show.
        replicas = get_dp_group()
        arrays = {"prefill": np.concatenate(gathered(replicas, prefill([job["prompts"][replicas.rank_in_group]])))}
    else:
        arrays = {"prefill": prefill(job["prompts"])}
    if opening := job.get("opening"):
        sampling = SamplingParams(max_tokens=len(job["prompts"][0]) - len(opening), temperature=0, ignore_eos=True)
        arrays["written"] = (
            llm.generate({"prompt_token_ids": opening}, sampling, use_tqdm=False)[0].outputs[0].token_ids
        )
    if job["mode"] != "eager":
        # Single-token steps replay other graphs than prompts do, so they are compared with a prefill of their tokens.
        start = job["prompts"][0][:8]
        sampling = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True, logprobs=vocabulary)
        decoded = llm.generate({"prompt_token_ids": start}, sampling, use_tqdm=False)[0].outputs[0]
        arrays["decoded"] = distributions(decoded.logprobs, vocabulary)
        arrays["decoded_as_prefill"] = prefill([[*start, *decoded.token_ids]])[0, len(start) - 1 :]
    return arrays, llm.apply_model(describe_model)[0], llm


def run_server(job):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", job["checkpoint"], *job["flags"]]
    for name, value in (engine_options(job) | {"host": "127.0.0.1", "port": port}).items():
        command += [f"--{name.replace('_', '-')}", json.dumps(value) if isinstance(value, dict) else str(value)]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode(), headers)
        with opener.open(request, timeout=600) as reply:
            return json.load(reply)

    server = subprocess.Popen(command)
    try:
        model = None
        while model is None:
            if server.poll() is not None:
                sys.exit("vllm serve stopped")
            try:
                model = ask("/v1/models")["data"][0]["id"]
            except OSError:
                time.sleep(1)
        body = {"model": model, "max_tokens": 1, "temperature": 0, "prompt_logprobs": job["vocabulary"]}
        replies = [ask("/v1/completions", body | {"prompt": prompt})["choices"][0] for prompt in job["prompts"]]
    finally:
        server.terminate()
        server.wait()
    tokens = [str(token) for token in range(job["vocabulary"])]
    rows = [[[at[token]["logprob"] for token in tokens] for at in reply["prompt_logprobs"][1:]] for reply in replies]
    return {"prefill": np.array(rows)}


def main():
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())

    def save(arrays, facts):
        if os.environ.get("RANK", "0") != "0":
            return
        np.savez(path.with_name("distributions.npz"), **arrays)
        path.with_name("facts.json").write_text(json.dumps(facts))

    if job["mode"] == "server":
        save(run_server(job), {})
        return
    # Timed engines start side by side, and then take turns: nobody is timed while another loads or decodes.
    with Path(job["turns"]).open("a") as turns:
        fcntl.flock(turns, fcntl.LOCK_SH)
        arrays, facts, llm = run_offline(job)
        save(arrays, facts)
        if job["mode"] == "timed":
            fcntl.flock(turns, fcntl.LOCK_EX)
            for name, figure in time_decoding(llm, job["prompts"][0]):
                facts[name] = figure
                save(arrays, facts)


if __name__ == "__main__":
    main()

"""Converts each case, starts its engine in a process of its own, and compares the result with the reference.

CKPTFIX_GPU_JOBS is the number of ranks that run at a time, and CKPTFIX_GPU_RESULTS a folder that gets each engine's
log and a line of figures as soon as its case ends.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from tokenizers import Tokenizer

import ckptfix
from benchmarks.checkpoints import make_checkpoint
from tests.gpu.cases import MADE, VOCABULARY
from tests.loopback import free_port
from tests.support import GPTQ, config_of, corpus, expected, is_at_hand

HERE = Path(__file__).parent
TOKENIZER = GPTQ
TIME_LIMIT_S = 1800
OPENING = "And the LORD spake unto Moses, saying,"
ON_ONE_GPU = {
    "MASTER_ADDR": "127.0.0.1",
    "LOCAL_RANK": "0",
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


@dataclass
class Start:
    """What an engine is started with."""

    source: Path
    checkpoint: Path
    fidelity: str
    flags: list[str]
    serve_env: dict

    @property
    def ranks(self):
        sizes = dict(pairwise(self.flags))
        return int(sizes.get("--tensor-parallel-size", 1)) * int(sizes.get("--data-parallel-size", 1))


@dataclass
class Outcome:
    checkpoint: Path
    log: str
    served: bool
    figures: dict
    distributions: np.ndarray | None = None


def is_trained(name):
    return "-trained-" in name


def release(version):
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def outside_pytest(changes):
    """An engine's environment. On Blackwell, Humming chooses other kernels when it sees pytest's variable."""
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"} | changes


def cosines(first, second):
    """By position. Centring makes log-probabilities and logits comparable."""
    first, second = (rows.astype(np.float64) - rows.mean(axis=-1, keepdims=True) for rows in (first, second))
    return (first * second).sum(axis=-1) / (np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1))


def has_answers(case):
    """Whether the producer's own logits are at hand."""
    return case.source not in MADE and is_at_hand(f"{case.source}.expected")


class Bench:
    def __init__(self, folder, vllm, gpu):
        self.folder, self.vllm, self.gpu = folder, vllm, gpu
        self.results = Path(os.environ.get("CKPTFIX_GPU_RESULTS", folder / "results")).resolve()
        self.results.mkdir(parents=True, exist_ok=True)
        self._jobs = int(os.environ.get("CKPTFIX_GPU_JOBS", min(12, os.cpu_count())))
        self._pool, self._places = ThreadPoolExecutor(self._jobs), threading.Semaphore(self._jobs)
        self._futures, self._locks, self._processes = {}, defaultdict(threading.Lock), set()

    def reason_to_skip(self, case):
        if release(self.vllm) < release(case.oldest_vllm):
            return f"needs vLLM {case.oldest_vllm}"
        if case.source not in MADE and not is_at_hand(case.source):
            return "needs a checkpoint that is not in the repository"
        return None

    def start(self, cases):
        for case in cases:
            if case.name not in self._futures and not self.reason_to_skip(case):
                self._futures[case.name] = self._pool.submit(self._run, case)

    def outcome(self, case):
        if reason := self.reason_to_skip(case):
            pytest.skip(reason)
        self.start([case])
        return self._futures[case.name].result()

    def wait_until_idle(self):
        wait(self._futures.values())

    def close(self):
        self._pool.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes):
            os.killpg(process.pid, signal.SIGKILL)

    def _call(self, arguments, log, environment=None):
        """Run Python in a process group of its own, so that a server's workers end with it. Say whether it passed."""
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=self.folder,
                env=outside_pytest(environment or {}),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._processes.add(process)
        try:
            return process.wait(TIME_LIMIT_S) == 0
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return False
        finally:
            self._processes.discard(process)

    @contextmanager
    def _room_for(self, ranks):
        """The ranks of a case wait for each other, so they take their places together."""
        places = min(ranks, self._jobs)
        with self._locks["places"]:
            for _ in range(places):
                self._places.acquire()
        try:
            yield
        finally:
            self._places.release(places)

    def _call_ranks(self, arguments, log, environment, ranks):
        """All the ranks share the one GPU, and so talk through gloo."""
        if ranks == 1:
            return self._call(arguments, log, environment)
        environment = environment | ON_ONE_GPU | {"WORLD_SIZE": str(ranks), "MASTER_PORT": free_port()}
        logs = [log, *(log.with_suffix(f".rank{rank}.log") for rank in range(1, ranks))]
        with ThreadPoolExecutor(ranks) as pool:
            return all(
                pool.map(
                    lambda rank: self._call(arguments, logs[rank], environment | {"RANK": str(rank)}), range(ranks)
                )
            )

    def _source(self, name):
        if name not in MADE:
            return corpus(name)
        source, (family, scheme, layers, sizes) = self.folder / name, MADE[name]
        with self._locks[source]:
            if not source.exists():
                make_checkpoint(family, scheme, source, layers, vocab_size=VOCABULARY, **sizes)
        return source

    def _convert(self, source, to, **options):
        """Cases that differ only in how they are served share one output."""
        name = "-".join([source.name, to, *(f"{key}={value}" for key, value in sorted(options.items()))])
        with self._locks[name]:
            report = ckptfix.convert(source, self.folder / name, to=to, vllm=self.vllm, gpu=self.gpu, **options)
        assert report.ok, report.findings
        return self.folder / name, report

    def _tokenizer(self, case):
        return Tokenizer.from_file(str(corpus(case.source) / "tokenizer.json"))

    def _prompts(self, case):
        if is_trained(case.source):
            ids = self._tokenizer(case).encode(topics["execmodel"]).ids
            return [ids[:160], ids[160:320]]
        if has_answers(case):
            return expected(case.source)["input_ids"].tolist()
        vocabulary = config_of(self._source(case.source))["vocab_size"]
        return np.random.default_rng(0).integers(3, vocabulary, (2, 48)).tolist()

    def _reference(self, case, start, sequences):
        """The producer's own logits where the weights were kept; otherwise those of the decoded weights."""
        if start.fidelity != "lossy" and has_answers(case):
            return expected(case.source)["logits"].numpy()
        dense, _ = self._convert(
            start.checkpoint if start.fidelity == "lossy" else start.source, "bf16", no_plugin=True
        )
        digest = zlib.crc32(json.dumps(sequences).encode())
        logits, prompts, log = (Path(f"{dense}-{digest}{suffix}") for suffix in (".npy", ".json", ".log"))
        with self._locks[logits]:
            if not logits.exists():
                prompts.write_text(json.dumps(sequences))
                assert self._call([HERE / "run_reference.py", dense, prompts, logits], log), log.read_text()
        return np.load(logits)

    def _run(self, case):
        figures = {"case": case.name, "vllm": self.vllm}
        try:
            return self._serve(case, figures)
        except Exception as error:
            figures["error"] = repr(error)[-1000:]
            raise
        finally:
            with self._locks["figures"], (self.results / f"{self.vllm}.jsonl").open("a") as lines:
                lines.write(json.dumps(figures) + "\n")

    def prepare(self, case):
        """Convert the source, and take the engine's command from the report. It needs no GPU."""
        source = self._source(case.source)
        if case.layout:
            source = case.layout(source, self.folder / case.label)
        flags = [*case.flags, *(["--tokenizer", str(TOKENIZER)] if case.mode == "server" else [])]
        if case.to == "exported":
            return Start(source, source, "exact", flags, {})
        output, report = self._convert(source, case.to, **{"no_plugin": not case.plugin, **case.convert})
        assert report.serve[:2] == ["vllm", "serve"]
        serve_env = report.serve_env
        return Start(source, output, report.fidelity, [*report.serve[3:], *flags], serve_env)

    def verdict(self, case, start):
        """What `verify` says of the command that the engine is started with."""
        deployment = {"vllm": self.vllm, "gpu": self.gpu, "no_plugin": not case.plugin}
        return ckptfix.verify(start.checkpoint, quick=True, engine_flags=start.flags, **deployment)

    def _serve(self, case, figures):
        start, prompts = self.prepare(case), self._prompts(case)
        job = {"checkpoint": str(start.checkpoint), "flags": start.flags, "mode": case.mode, "prompts": prompts}
        job |= {"vocabulary": config_of(start.source)["vocab_size"], "turns": str(self.folder / "turns")}
        if is_trained(case.source):
            job["opening"] = self._tokenizer(case).encode(OPENING).ids
        work = self.folder / "jobs" / case.name
        work.mkdir(parents=True)
        (work / "job.json").write_text(json.dumps(job))

        environment = {"VLLM_PLUGINS": "ckptfix" if case.plugin else "", "VLLM_LOGGING_LEVEL": "INFO"}
        environment |= {} if case.mode == "server" else {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        environment |= start.serve_env | case.environment
        log = self.results / f"{self.vllm}-{case.name}.log"
        with self._room_for(start.ranks):
            began = time.perf_counter()
            self._call_ranks([HERE / "run_engine.py", work / "job.json"], log, environment, start.ranks)
        served = (work / "facts.json").exists()
        figures |= {"served": served, "flags": start.flags, "serve_env": start.serve_env, "fidelity": start.fidelity}
        figures["wall_s"] = round(time.perf_counter() - began)
        if not served:
            return Outcome(start.checkpoint, log.read_text(), served, figures)

        figures |= json.loads((work / "facts.json").read_text())
        figures["predicted_kernel"] = self.verdict(case, start).kernel
        if loading := re.search(r"Model loading took ([\d.]+) GiB.*?([\d.]+) seconds", log.read_text()):
            figures |= {"weights_gib": float(loading[1]), "load_s": float(loading[2])}
        arrays = np.load(work / "distributions.npz")
        figures |= self._agreement(case, start, job, arrays)
        return Outcome(start.checkpoint, log.read_text(), served, figures, arrays["prefill"])

    def _agreement(self, case, start, job, arrays):
        """What the engine wrote is read by the reference as one more prompt."""
        written = arrays["written"].tolist() if "written" in arrays else []
        sequences = [*job["prompts"], *([job["opening"] + written] if written else [])]
        logits = self._reference(case, start, sequences)[:, :-1]
        by_position = cosines(arrays["prefill"], logits[: len(job["prompts"])])
        figures = {"median": np.median(by_position), "mean": by_position.mean()}
        if "decoded" in arrays:
            figures["decode_median"] = np.median(cosines(arrays["decoded"], arrays["decoded_as_prefill"]))
        if written:
            figures["text"] = self._tokenizer(case).decode(written)
            figures["text_agreement"] = np.mean(logits[-1, -len(written) :].argmax(axis=-1) == written)
        return figures


def find_deployment():
    """The installed vLLM and the GPU, or a skip."""
    torch = pytest.importorskip("torch")
    try:
        vllm = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        pytest.skip("needs vLLM")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if "ckptfix" not in metadata.entry_points(group="vllm.general_plugins").names:
        pytest.fail("Install ckptfix beside vLLM, which finds the plugin through its entry point.")
    return vllm, "sm{}{}".format(*torch.cuda.get_device_capability())

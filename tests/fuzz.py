"""Fuzz targets for the header, index and config readers. The tests run them with seeds.

To run them under coverage guidance: pip install atheris && python -m tests.fuzz -max_total_time=60
"""

import copy
import json
import struct
import sys
import tempfile
from pathlib import Path

import safetensors

import ckptfix
from ckptfix.findings import Refusal
from ckptfix.storage.arrays import Shard
from ckptfix.storage.header import read_header
from tests.support import EXAMPLE, GPTQ, NEMOTRON, reshard, writable_copy

SOURCES = [(EXAMPLE, None), (GPTQ, None), (NEMOTRON, None), (EXAMPLE, "cutlass"), (EXAMPLE, "humming"), (GPTQ, "int4")]
_HEADER = (
    b'{"__metadata__":{"format":"pt"},"a":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]},'
    b'"b":{"dtype":"U8","shape":[],"data_offsets":[12,13]},"c":{"dtype":"F32","shape":[0],"data_offsets":[13,13]}}'
)
_TOKENS = [
    b"",
    b" ",
    b"0",
    b"1",
    b"-",
    b".",
    b"e",
    b",",
    b":",
    b'"',
    b"\\",
    b"[",
    b"]",
    b"{",
    b"}",
    b"null",
    b"\n",
    b"\x0c",
    b"\xc3",
]
_ODD_VALUES = [
    None,
    True,
    False,
    0,
    1,
    -1,
    3,
    16,
    0.5,
    1e300,
    10**400,
    float("nan"),
    float("inf"),
    "",
    "x",
    "re:(",
    "\x1b[2J\ud800",
]
_ODD_VALUES += [[], [None], [[]], ["*", 1], {}, {"a": {}}, {"__float__": "Infinity"}]


def parse_shard(data):
    return read_header(Shard("fuzz.safetensors", None), len(data), lambda offset, count: data[offset : offset + count])


def check_header(data):
    """Take `data` as edits to a sound header, three bytes each. Whatever ckptfix accepts, safetensors must."""
    header = _HEADER
    for place, token, removed in zip(data[0::3], data[1::3], data[2::3], strict=False):
        header = header[:place] + _TOKENS[token % len(_TOKENS)] + header[place + removed % 3 :]
    for shard in (struct.pack("<Q", len(header)) + header + bytes(13), data):
        try:
            tensors = parse_shard(shard)
        except Refusal:
            continue
        assert {tensor.name for tensor in tensors} == {name for name, _ in safetensors.deserialize(shard)}


def _places(value, depth=0):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from list(_places(value[key], depth + 1))[: 200 if depth == 0 else 25]


class DocumentTarget:
    """A real checkpoint whose JSON files are edited, value by value."""

    def __init__(self, scratch, number):
        source, target = SOURCES[number]
        self.folder, self.out = Path(scratch, "checkpoint"), Path(scratch, "out")
        if target:
            ckptfix.convert(source, self.folder, to=target, pad_hidden=128)
        else:
            reshard(writable_copy(source, self.folder))
        self.reference = source
        self.documents = {
            path: json.loads(path.read_text())
            for path in sorted(self.folder.glob("*.json"))
            if "token" not in path.name
        }

    def check(self, data):
        """Any exception is a failure. Returns whether the checkpoint passed."""
        documents, paths = copy.deepcopy(self.documents), [*self.documents, *[self.folder / "config.json"] * 4]
        for file, high, low, value in list(zip(*[data[start::4] for start in range(4)], strict=False))[
            : 1 + len(data) % 2 + data[0] % 2 if data else 0
        ]:
            if places := list(_places(documents[paths[file % len(paths)]])):
                parent, key = places[(256 * high + low) % len(places)]
                if value < 40:
                    del parent[key]
                else:
                    parent[key] = copy.deepcopy(_ODD_VALUES[value % len(_ODD_VALUES)])
        for path, document in documents.items():
            path.write_text(json.dumps(document))
        reports = [
            ckptfix.inspect(self.folder),
            ckptfix.convert(self.folder, self.out, dry_run=True, pad_hidden=256, workers=1),
        ]
        reports.append(ckptfix.verify(self.folder, reference=self.reference, quick=True))
        reports.append(ckptfix.verify(self.folder, vllm="none", quick=True))
        json.dumps([report.to_dict() for report in reports], allow_nan=False)
        return reports[-1].ok


if __name__ == "__main__":
    import atheris

    atheris.instrument_all()
    with tempfile.TemporaryDirectory() as folder:
        targets = [DocumentTarget(Path(folder, str(number)), number).check for number in range(len(SOURCES))]
        atheris.Setup(sys.argv, lambda data: [*targets, check_header][data[0] % 7](data[1:]) if data else None)
        atheris.Fuzz()

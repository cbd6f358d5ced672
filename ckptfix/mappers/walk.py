"""Read every slot of an architecture through a dialect, and go on past a failure so that all are reported together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ckptfix.findings import Finding, Refusal
from ckptfix.formats.floats import CONTAINERS, FLOATS
from ckptfix.formats.schemes import Dense, Fp8
from ckptfix.mappers.dialects import gptq
from ckptfix.mappers.fused import Experts, Projection, read_fused
from ckptfix.mappers.reader import Dialect, Reader
from ckptfix.models.architecture import ExpertGroup, Size
from ckptfix.models.model import GateUp, Matrix, can_fuse, fuse, split
from ckptfix.storage.arrays import Array


def _decoded(matrix: Matrix) -> Matrix:
    return replace(matrix.reformatted(Dense("F32"), matrix.decoded()), decoded_from=matrix.format)


def _reinterpret(gate: Matrix, up: Matrix, order: GateUp, has_data: bool) -> tuple[Matrix, Matrix]:
    """Take the stored gate_proj and up_proj as one matrix, end to end, whose rows are in this order."""
    if order != "interleaved":
        return (gate, up) if order == "gate-first" else (up, gate)
    alike = can_fuse(gate, up) if has_data else gate.format == up.format
    # Rows of two formats cannot share a packed matrix, and rows that share a scale cannot be parted.
    if not alike or gate.global_scale is not None or isinstance(gate.format, Fp8):
        gate, up = _decoded(gate), _decoded(up)
    return split(fuse(gate, up, "gate-first"), order)


class Walk:
    """The matrices and tensors read so far, and the failures met."""

    def __init__(self, reader: Reader, dialect: Dialect) -> None:
        self.reader, self.dialect = reader, dialect
        self.matrices: dict[str, Matrix] = {}
        self.tensors: dict[str, Array] = {}
        self.failures: list[Finding] = []
        was_stacked = reader.architecture.family.stacks_experts
        halves = was_stacked and dialect is gptq.DIALECT and gptq.stores_halves(reader.quantization_config)
        self.split_order: GateUp = reader.gate_up or ("interleaved" if halves else "gate-first")
        self.met_split_experts = False

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.failures += refusal.findings

    def _read_matrices(self, chosen: list[str]) -> None:
        for name in chosen:
            try:
                self.matrices[name] = self.dialect.read_matrix(self.reader, self.reader.architecture.matrices[name])
            except Refusal as refusal:
                self.failures += refusal.findings

    def _read_list(self, reader: Reader, projection: Projection) -> Experts:
        """Read a projection that is a list of linear layers, `gate_up_projs.N` or `down_projs.N`."""
        first = reader.architecture.matrices[projection.expert_group.matrix(0, "down_proj")]
        slot = first._replace(sizes=(Size(projection.rows), Size(projection.columns)))
        matrices = []
        for expert in range(projection.count):
            with self.recording_failure():
                listed = slot._replace(name=f"{projection.name}s.{expert}", expert=expert)
                matrices.append(self.dialect.read_matrix(reader, listed))
        return Experts(matrices)

    def _is_listed(self, expert_group: ExpertGroup) -> bool:
        names = (f"{expert_group.name}.down_projs.{expert}.bias" for expert in range(expert_group.count))
        return self.reader.architecture.family.stacks_experts and any(name in self.reader for name in names)

    def _read_experts(self, expert_group: ExpertGroup) -> None:
        if self._is_listed(expert_group):
            self.matrices |= read_fused(self.reader, expert_group, self._read_list)
        elif (fused := self.dialect.read_experts(self.reader, expert_group)) is not None:
            self.matrices |= fused
        else:
            self._read_matrices(expert_group.matrices())
            if "gate_proj" in expert_group.roles and not self.failures:
                self._settle_gate_and_up(expert_group)

    def _settle_gate_and_up(self, expert_group: ExpertGroup) -> None:
        self.met_split_experts = True
        for gate, up in zip(expert_group.matrices("gate_proj"), expert_group.matrices("up_proj"), strict=True):
            pair = _reinterpret(self.matrices[gate], self.matrices[up], self.split_order, self.reader.has_data)
            self.matrices[gate], self.matrices[up] = pair

    def read_all(self) -> None:
        """Read the matrices, then the experts, then the other tensors."""
        architecture = self.reader.architecture
        self._read_matrices([name for name, slot in architecture.matrices.items() if slot.expert is None])
        for expert_group in architecture.expert_groups:
            with self.recording_failure():
                self._read_experts(expert_group)
        for name, slot in architecture.tensors.items():
            is_foreign = architecture.family.is_inferred or slot.kind == "tower"  # It may be a buffer of indices.
            with self.recording_failure():
                self.tensors[name] = self.reader.take(name, slot.shape, tuple(CONTAINERS) if is_foreign else FLOATS)

"""A copy of a trained checkpoint, and the places in it where a fault can be planted in any dialect."""

import random
from contextlib import contextmanager

import torch

from tests.support import editing_json, editing_tensors, model_of


def octets(tensor):
    return tensor.view(torch.uint8)


class Victim:
    """A copy of a checkpoint and of its reference, with one seeded layer of experts and one of attention."""

    def __init__(self, folder, reference, seed):
        self.folder, self.reference, self.model = folder, reference, model_of(folder)
        self.random = random.Random(seed)
        blocks = self.model.architecture.expert_groups
        self.block = self.random.choice([b for b in blocks if not any(self.matrix(n).is_dense for n in b.matrices())])
        self.expert = self.random.randrange(self.block.count)
        self.attention = self.random.choice(self.model.architecture.attentions)
        self.up, self.down = (self.matrix(self.block.matrix(self.expert, role)) for role in ("up_proj", "down_proj"))
        self.query = self.matrix(f"{self.attention}.q_proj")
        self.is_stacked = self.down.codes.origin.endswith("experts.down_proj")

    def matrix(self, name):
        return self.model.matrices[name]

    def tensors(self):
        return editing_tensors(self.folder)

    def config(self):
        return editing_json(self.folder / "config.json")

    @contextmanager
    def stored(self, array):
        """The stored tensor behind one part of a matrix; of stacked experts, the chosen one's."""
        with self.tensors() as tensors:
            whole = tensors[array.origin]
            yield whole[self.expert] if self.is_stacked and ".experts." in array.origin and whole.ndim else whole

    def noise(self, count):
        generator = torch.Generator().manual_seed(self.random.randrange(1 << 30))
        return torch.randint(256, (count,), dtype=torch.uint8, generator=generator)

    def place_experts(self, order):
        """Expert i takes what expert order[i] had."""
        with self.tensors() as tensors:
            before = {name: value.clone() for name, value in tensors.items() if name.startswith(self.block.name)}
            for name, value in before.items():
                expert, _, rest = name.removeprefix(f"{self.block.name}.").partition(".")
                if expert.isdigit():
                    tensors[name] = before[f"{self.block.name}.{order[int(expert)]}.{rest}"].clone()
                elif value.ndim:
                    tensors[name] = torch.stack([value[source] for source in order])

    def add_kv_scales(self, folder=None):
        """As a calibration would leave them: the keys and values of these models reach 2 to 17."""
        folder, names = folder or self.folder, self.model.architecture.kv_scale_names()
        with editing_tensors(folder) as tensors:
            tensors |= {name: torch.tensor(20 / 448) for name in names}
        return names[-1]

"""Each rank takes the right bytes of every layout: the ranks' outputs add up to the unsharded block's."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfix.formats import definitions as layouts
from ckptfix.plugin.description import Description, ModuleFormat, Swiglu
from ckptfix.plugin.expert_share import PROJECTIONS, ExpertShare
from ckptfix.plugin.guard import EXPERTS, KnownCase, RoutingWeights, decode, expert_outputs
from ckptfix.plugin.refusal import CannotServe
from ckptfix.plugin.repack import Quantized, divide_down_bias, experts_to_cutlass
from tests.plugin.model_of_marlin import NVFP4, experts_kernel, relative_error, same_bytes, to_plain

BLOCK = "model.layers.0.mlp.experts"
SWIGLU = Swiglu(1.702, 1.0, 7.0)
INT4 = ModuleFormat("int4", 64)


def describe(layout, gate_up="interleaved", module_format=NVFP4, swiglu=SWIGLU):
    return Description(layout, gate_up, 1, False, swiglu, {BLOCK: module_format})


DESCRIPTIONS = {
    "gpt-oss nvfp4": describe("nvfp4"),
    "gpt-oss nvfp4 gate-first": describe("nvfp4", "gate-first"),
    "gpt-oss nvfp4 up-first": describe("nvfp4", "up-first", ModuleFormat("nvfp4", 16)),
    "gpt-oss marlin": describe("marlin"),
    "gpt-oss marlin int4": describe("marlin", module_format=INT4),
    "gpt-oss cutlass": describe("cutlass", "up-first"),
    "nemotron marlin": describe("marlin", swiglu=None),
    "nemotron marlin int4": describe("marlin", module_format=ModuleFormat("int4", 32), swiglu=None),
    "nemotron cutlass": describe("cutlass", swiglu=None),
}
every_layout = pytest.mark.parametrize("description", DESCRIPTIONS.values(), ids=DESCRIPTIONS)


def store_projection(plain, description, gated):
    """One projection's stacks as the converter writes them, by key."""
    module_format = description.modules[BLOCK]
    rows = torch.arange(plain.weight.shape[1])
    if gated and description.gate_up != "interleaved":
        gate, up = rows[0::2], rows[1::2]
        rows = torch.cat([gate, up] if description.gate_up == "gate-first" else [up, gate])
    weight, scale, global_scale = plain.weight[:, rows], plain.scale[:, rows], plain.global_scale
    stored = {} if plain.bias is None else {"bias": plain.bias[:, rows]}
    input_scale = torch.linspace(1, 2, EXPERTS)
    if description.layout == "nvfp4":
        weight, scale = weight.mT.contiguous(), scale.mT.contiguous()
    elif description.layout == "cutlass":
        scale, stored["alpha"] = layouts.cutlass_swizzle(scale), global_scale * input_scale.max()
    else:
        weight, stored = layouts.marlin_tile(weight), {k: layouts.marlin_permute_bias(v) for k, v in stored.items()}
        if module_format.is_integer:
            return {"weight": weight, "weight_scale": layouts.marlin_permute_scales(scale), **stored}
        rescale = layouts.marlin_rescale(scale)
        scale, global_scale = (
            layouts.marlin_block_scales(scale, rescale),
            layouts.marlin_global_scale(global_scale, rescale),
        )
    if gated:
        input_scale = input_scale[:, None].repeat(1, 2)
        global_scale = global_scale if description.layout == "marlin" else global_scale[:, None].repeat(1, 2)
    stored |= {"input_scale": input_scale} if module_format.input_scale else {}
    return {"weight": weight, "weight_scale": scale, "weight_scale_2": global_scale, **stored}


class ExpertGroup:
    def __init__(self, description, hidden=128, intermediate=512, seed=0):
        self.description, self.format, self.sizes = description, description.modules[BLOCK], (hidden, intermediate)
        case, gated = KnownCase(self.format, seed), description.swiglu is not None
        self.plain = case.experts(gated=gated, hidden=hidden, intermediate=intermediate)
        self.batch = case.batch(12, width=hidden)
        self.stored = {
            f"{projection}_{key}": stack
            for projection, plain in zip(PROJECTIONS, self.plain, strict=True)
            for key, stack in store_projection(plain, description, gated and projection == "w13").items()
        }

    def load(self, local_experts=tuple(range(EXPERTS)), rank=0, ranks=1):
        share = ExpertShare(BLOCK, self.description, EXPERTS, *self.sizes, local_experts, rank, ranks)
        tensors = share.allocate()
        for name, stack in self.stored.items():
            if share.is_gpt_oss:
                share.load_stack(name, tensors[name], stack)
            else:
                for expert, matrix in enumerate(stack):
                    share.load(name, tensors[name], matrix, expert)
        share.check_filled()
        return share, tensors

    def for_marlin(self, **place):
        share, tensors = self.load(**place)
        return [share.for_marlin(tensors, projection) for projection in PROJECTIONS]

    def output(self, w13, w2, expert_map=None):
        kernel = experts_kernel(self.format, self.description.swiglu)
        return kernel(RoutingWeights.INSIDE, w13, divide_down_bias(w2), replace(self.batch, expert_map=expert_map))

    def assert_adds_up(self, outputs):
        whole = expert_outputs(*self.plain, self.format, self.description.swiglu, self.batch)
        assert relative_error(sum(output.float() for output in outputs), whole) < 0.005


@every_layout
@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_tensor_parallel_ranks_hold_the_whole_block(description, ranks):
    block = ExpertGroup(description)
    shares = [block.for_marlin(rank=rank, ranks=ranks) for rank in range(ranks)]
    for index, axis in ((0, 1), (1, 2)):
        pieces = [decode(to_plain(share[index], block.format), block.format) for share in shares]
        assert torch.equal(torch.cat(pieces, axis), decode(block.plain[index], block.format))
    block.assert_adds_up(block.output(*share) for share in shares)


@every_layout
@pytest.mark.parametrize(
    "placement", [[(0, 1), (2, 3)], [(0, 2), (1, 3)], [(0,), (1,), (2,), (3,)], [(0, 1), (2,), (3,)]]
)
def test_expert_parallel_ranks_hold_the_whole_block(description, placement):
    block = ExpertGroup(description, hidden=192, intermediate=128)
    maps = [torch.tensor([local.index(e) if e in local else -1 for e in range(EXPERTS)]) for local in placement]
    block.assert_adds_up(
        block.output(*block.for_marlin(local_experts=local), expert_map)
        for local, expert_map in zip(placement, maps, strict=True)
    )


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.sampled_from(sorted(DESCRIPTIONS)), st.integers(1, 5), st.integers(1, 3), st.integers(1, 3), st.integers(0, 99)
)
def test_any_allowed_size_and_split_adds_up(name, hidden_tiles, tiles_a_rank, ranks, seed):
    intermediate = ranks * tiles_a_rank * (128 if hidden_tiles % 2 else 64)
    block = ExpertGroup(DESCRIPTIONS[name], 64 * hidden_tiles, intermediate, seed)
    block.assert_adds_up(block.output(*block.for_marlin(rank=rank, ranks=ranks)) for rank in range(ranks))


def test_the_marlin_layout_is_served_as_loaded():
    share, tensors = ExpertGroup(DESCRIPTIONS["gpt-oss marlin"]).load()
    assert share.for_marlin(tensors, "w13").weight is tensors["w13_weight"]


@pytest.mark.parametrize("name", ["gpt-oss cutlass", "nemotron cutlass"])
def test_flashinfer_gets_the_stored_bytes_and_the_largest_input_scale_of_any_rank(name):
    block = ExpertGroup(DESCRIPTIONS[name], hidden=192)
    share, tensors = block.load(local_experts=(0, 1))
    for projection, gated in (("w13", share.is_gpt_oss), ("w2", False)):
        ready = experts_to_cutlass(share.as_loaded(tensors, projection), tensors[f"{projection}_alpha"], gated=gated)
        for key, value in zip(("weight", "weight_scale", "alpha", "bias"), vars(ready).values(), strict=True):
            assert value is None or same_bytes(value, block.stored[f"{projection}_{key}"][:2])
        assert tensors[f"{projection}_input_scale"].max() == 2


@pytest.mark.parametrize(("hidden", "intermediate", "ranks"), [(192, 256, 4), (128, 192, 2), (192, 192, 1)])
def test_a_split_that_marlin_cannot_take_is_refused(hidden, intermediate, ranks):
    with pytest.raises(CannotServe, match=rf"{BLOCK}.*padded for --tp 1.*again with --tp {ranks}"):
        ExpertShare(BLOCK, describe("nvfp4"), EXPERTS, hidden, intermediate, (0,), 0, ranks)


@pytest.mark.parametrize(("name", "key"), [("gpt-oss nvfp4", "w2_weight_scale"), ("nemotron marlin", "3.down_proj.w")])
def test_a_missing_tensor_is_named(name, key):
    block = ExpertGroup(DESCRIPTIONS[name])
    del block.stored["w2_weight_scale"]
    with pytest.raises(CannotServe, match=f"Nothing was loaded for .*{BLOCK}.{key}"):
        block.load()


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("w13_weight", lambda stack: stack.mT, r"w13_weight is torch.uint8 \[4, 1024, 64\]"),
        ("w2_weight_scale", lambda stack: stack.view(torch.uint8), "w2_weight_scale is torch.uint8"),
        ("w2_weight_scale_2", lambda stack: stack[0], r"w2_weight_scale_2 is torch.float32 \[\]"),
        ("w13_weight_scale_2", lambda stack: stack * torch.tensor([1, 2]), "differs between gate and up"),
        ("w2_weight_scale_2", lambda stack: stack * torch.nan, "global scale that is not finite"),
        ("w2_weight_scale", lambda stack: (-stack.float()).to(stack.dtype), "negative or not finite"),
    ],
)
def test_a_damaged_tensor_is_refused(key, damage, message):
    block = ExpertGroup(DESCRIPTIONS["gpt-oss nvfp4"])
    block.stored[key] = damage(block.stored[key])
    with pytest.raises(CannotServe, match=message):
        block.for_marlin()


@pytest.mark.parametrize(
    ("global_scale", "bias", "fits"), [(6e31, 0.01, True), (6e36, 0.01, False), (0, 1, False), (0, 0, True)]
)
def test_the_down_bias_is_divided_only_where_bfloat16_holds_the_result(global_scale, bias, fits):
    stack = Quantized(None, None, torch.tensor([float(global_scale)]), torch.full((1, 64), bias).bfloat16())
    assert (divide_down_bias(stack) is not None) == fits

"""One kind of module on one deployment: what kernel choice and every rule are asked about."""

from dataclasses import dataclass

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.gpus import generation_of
from ckptfix.engines.modules import ModuleClass, ModuleTraits
from ckptfix.engines.settings import EngineSettings, Loader
from ckptfix.formats.schemes import Dense, Fp8, Integer
from ckptfix.models.architecture import Family
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import PLUGIN_DIALECTS, Model
from ckptfix.models.slots import ROW_PARALLEL_ROLES


@dataclass(frozen=True)
class Case:
    """One class of modules, in one model, on one deployment."""

    settings: EngineSettings
    module_class: ModuleClass
    kernel: str | None = None
    """The MoE kernel, for routed experts that have one."""

    @property
    def release(self) -> int:
        return self.settings.release

    @property
    def loader(self) -> Loader:
        return self.settings.loader

    @property
    def ranks(self) -> int:
        """How many ranks share each of this module's matrices."""
        return self.settings.ranks.get(self.traits.kind, self.deployment.tp)

    @property
    def by_plugin(self) -> bool:
        return self.quantized and self.dialect in PLUGIN_DIALECTS

    @property
    def generation(self) -> int:
        return generation_of(self.deployment.sm)

    @property
    def matrices(self) -> list[Matrix]:
        """Those of the first module; for experts, of its first expert."""
        return next(iter(self.module_class.modules.values()))

    @property
    def model(self) -> Model:
        return self.settings.model

    @property
    def deployment(self) -> Deployment:
        return self.settings.deployment

    @property
    def traits(self) -> ModuleTraits:
        return self.module_class.traits

    @property
    def family(self) -> Family:
        return self.model.architecture.family

    @property
    def dialect(self) -> str:
        return self.model.dialect

    @property
    def method(self) -> str:
        return str(self.model.quantization_config.get("quant_method"))

    @property
    def algorithm(self) -> str:
        return self.module_class.algorithm

    @property
    def experts(self) -> bool:
        return self.traits.kind == "experts"

    @property
    def is_attention(self) -> bool:
        return self.traits.role == "qkv_proj"

    @property
    def is_whole_model(self) -> bool:
        """True for one class in each model, which stands for the whole of it."""
        return self.traits.kind == "lm_head"

    @property
    def format(self) -> str:
        return "dense" if isinstance(self.traits.format, Dense) else self.traits.format.name

    @property
    def quantized(self) -> bool:
        return self.format != "dense"

    @property
    def integer(self) -> bool:
        """Whether the weights are integers and the inputs are not quantized."""
        return isinstance(self.traits.format, Integer) and self.traits.activations is None

    @property
    def fp8_scaling(self) -> str | None:
        """What the scales of FP8 weights cover: a `tensor`, a `channel` or a `block`."""
        return self.traits.format.scaling if isinstance(self.traits.format, Fp8) else None

    @property
    def asymmetric(self) -> bool:
        return isinstance(self.traits.format, Integer) and not self.traits.format.symmetric

    @property
    def group(self) -> int:
        """The inputs that share a scale; 1 where no split can cut a group."""
        return 1 if self.traits.per_channel else self.traits.format.group_size or 1

    @property
    def splits_inputs(self) -> bool:
        return self.traits.role in ROW_PARALLEL_ROLES

    @property
    def split_size(self) -> int:
        """The length of the axis that the ranks share."""
        return self.traits.columns if self.splits_inputs else self.traits.rows

    def number(self, key: str, default: int | None = None) -> int:
        """Return a setting of the config, as it is in these modules' layer."""
        return self.module_class.layer_view(self.model.architecture).number(key, default)

    @property
    def local_outputs(self) -> list[int]:
        """One rank's rows of each of the matrices that the engine takes this linear layer to be made of."""
        rows = self.traits.rows
        if self.traits.role == "qkv_proj":
            heads = self.number("num_attention_heads")
            keys = max(1, self.number("num_key_value_heads", heads) // self.ranks) * (rows // heads)
            return [rows // self.ranks, keys, keys]
        if self.traits.role == "in_proj":
            heads = self.number("mamba_num_heads")
            inner = heads * self.number("mamba_head_dim")
            state = (rows - heads - 2 * inner) // 2
            return [part // self.ranks for part in (inner, inner, state, state, heads)]
        return [rows if self.splits_inputs else rows // self.ranks]

    @property
    def local_shape(self) -> tuple[int, int]:
        """One rank's [out, in]; for experts, its intermediate size and their width."""
        rows, columns = self.traits.rows, self.traits.columns
        if self.traits.role == "qkv_proj":
            return sum(self.local_outputs), columns
        return (rows, columns // self.ranks) if self.splits_inputs else (rows // self.ranks, columns)

    def share_is_multiple_of(self, multiple: int) -> bool:
        """Whether each rank's part of the split axis is a whole multiple of this."""
        return self.split_size % (self.ranks * multiple) == 0

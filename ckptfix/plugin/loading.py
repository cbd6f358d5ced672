"""What the quantized layers of one model share while vLLM loads it."""

import logging
from dataclasses import dataclass
from typing import Protocol

from .description import Description
from .inventory import Inventory

# Under vLLM's own logger, to share its handler and level.
logger = logging.getLogger("vllm.ckptfix")

# gpt-oss's loader transposes and slices any key that holds `.w13_weight` or the like, as if it were dense. Under this
# prefix a key reaches the loader of its parameter untouched.
STACK_PREFIX = "stacked_"


class Share(Protocol):
    """One rank's part of a quantized layer."""

    def check_filled(self) -> None:
        """Raise if a parameter got no tensor from the checkpoint."""


@dataclass
class Loading:
    """The checkpoint's description, and the account of its tensors."""

    description: Description
    inventory: Inventory | None = None
    """None until vLLM builds the first layer, and the model's config is known."""
    weights_are_random: bool = False

    def check_loaded(self, module: str, share: Share) -> None:
        """Raise unless all of this layer was loaded, and all of the model. A draft model reads only part of it."""
        if self.weights_are_random:
            return
        if self.inventory and module.startswith(("model.", "backbone.")):
            self.inventory.finish()
        share.check_filled()

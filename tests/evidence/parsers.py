"""What an engine's own parser says on a pretended GPU. Call it in a process that does nothing else with the engine."""

from ckptfix.engines import parser_child
from tests.engines import pretend_gpu
from tests.engines.sglang import cpu_loader


def answer(engine, words=()):
    if engine == "sglang":
        cpu_loader.pretend(90)
    else:
        pretend_gpu.install()
    return parser_child.answer(engine, list(words))

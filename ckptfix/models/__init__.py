"""What a config implies, and the one view of a model that every dialect is read into and written from."""

import pkgutil
from functools import cache
from importlib import import_module

from ckptfix.findings import Refusal, finding
from ckptfix.models import families
from ckptfix.models.architecture import Family
from ckptfix.storage.documents import Document, texts


@cache
def known_families() -> tuple[Family, ...]:
    """Return the family of each file in `families/`."""
    names = sorted(module.name for module in pkgutil.iter_modules(families.__path__))
    return tuple(import_module(f"{families.__name__}.{name}").FAMILY for name in names)


def family_of(config: Document) -> Family | None:
    """Tell a config's family from its `model_type` and `architectures`. Return None where neither names a known one."""
    model_type = config.get("model_type")
    classes = texts(config.get("architectures"))
    for family in known_families():
        class_of = {family.name: family.model_class, **family.variants}
        has_type = isinstance(model_type, str) and model_type in class_of
        has_class = any(name in classes for name in class_of.values())
        if (has_type and (has_class or not classes)) or (has_class and model_type is None):
            return family
        if has_type or has_class:
            named = f"model_type is {str(model_type)[:60]} and architectures is {', '.join(classes)[:80]}"
            raise _unknown(f"{named}, and only one of them is {family.title}'s.")
        if family.native and family.native.recognizes(config):
            return family
    if not (classes or (model_type and isinstance(model_type, str))):
        raise _unknown("config.json has neither a model_type nor architectures.")
    return None


def _unknown(detail: str) -> Refusal:
    return Refusal(finding("architecture-unknown", ("config.json", "model_type", "architectures"), detail))

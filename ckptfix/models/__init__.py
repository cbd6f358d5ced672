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


def family_of(config: Document) -> Family:
    """Tell a config's family from its `model_type` and `architectures`, which must not disagree."""
    model_type, classes = config.get("model_type"), texts(config.get("architectures"))
    for family in known_families():
        if model_type in (family.name, None) and (family.model_class in classes or (model_type and not classes)):
            return family
    titles = " nor ".join(family.title for family in known_families())
    detail = f"The model is {str(model_type)[:60]} ({', '.join(classes)[:80]}), neither {titles}."
    fix = f"Use a checkpoint whose model_type is {' or '.join(family.name for family in known_families())}."
    raise Refusal(finding("architecture-unknown", ("config.json", "model_type", "architectures"), detail, fix=fix))

"""What a config implies, and the one view of a model that every dialect is read into and written from."""

from ckptfix.findings import Refusal, finding
from ckptfix.models import gpt_oss, nemotron_h
from ckptfix.models.architecture import Architecture, Family
from ckptfix.storage.documents import Document, texts

FAMILIES = (gpt_oss.FAMILY, nemotron_h.FAMILY)


def family_of(config: Document) -> Family:
    model_type, classes = config.get("model_type"), texts(config.get("architectures"))
    for family in FAMILIES:
        if model_type in (family.name, None) and (family.model_class in classes or (model_type and not classes)):
            return family
    detail = f"The model is {str(model_type)[:60]} ({', '.join(classes)[:80]}), neither gpt-oss nor Nemotron-H."
    raise Refusal(finding("architecture-unknown", ("config.json", "model_type", "architectures"), detail))


def architecture_of(config: Document) -> Architecture:
    return family_of(config).architecture(config)

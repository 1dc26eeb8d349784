"""Networks that no name describes: a transformers config builds one, and a black box brings its own."""

from cyca.models.backbones import UsualInput
from cyca.models.providers.builtin import segmenters_in as segmenters_in

PRETRAINED = True
CLASSIFIERS: dict[str, str] = {}


def knows(name: str) -> bool:
    return False


def usual_input(name: str) -> UsualInput:
    return UsualInput((224, 224))

"""Recognising other people's segmenters. Each provider knows its own."""

from cyca.config.registry import PROVIDERS
from cyca.errors import CycaError
from cyca.models.checkpoints.recognition import Recognised
from cyca.models.checkpoints.spec import ModelSpec
from cyca.models.checkpoints.tensors import Tensors, chosen_prefix, describe, read_tensors

KNOWN_SEGMENTERS = (
    "Of other people's segmenters, cyca reads torchvision's FCN, DeepLabV3 and LRASPP, those of "
    "segmentation_models_pytorch, transformers' folders, and ONNX files."
)


def segmenters_in(tensors: Tensors) -> dict[str, tuple[str, Tensors]]:
    """By the prefix of their keys: the library that each seems to be of, and its tensors."""
    return {
        prefix: (library, own)
        for library in PROVIDERS
        for prefix, own in PROVIDERS.load(library).segmenters_in(tensors).items()
    }


def recognise_segmenter(spec: ModelSpec) -> list[Recognised]:
    """Every architecture that the weights fit. Some differ only in what a file cannot show, such as padding."""
    given, hint = spec.architecture, ""
    if found := segmenters_in(tensors := read_tensors(spec.path).tensors):
        library, own = found[chosen_prefix(found, spec.key, spec.path, "segmenter")]
        if fits := PROVIDERS.load(library).recognise(own, given and given.name):
            return fits
        hint = " For another encoder, name it as in --arch smp:Unet-dpn68, or give the folder of its save_pretrained."
        hint = f" It is no {given}." if given else hint * (library == "smp")
    raise CycaError(
        f"{spec.path} is no segmenter that cyca knows. It has {describe(tensors)}.{hint} {KNOWN_SEGMENTERS}"
    )

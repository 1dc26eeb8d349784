"""M-ADA (Qiao et al., 2020). The ascent is in methods/ascent.py, and the meta-learning in methods/mada.py."""

from cyca.methods.mada import Mada
from cyca.recipes.plain import CLASSIFIER, CLASSIFIER_EPOCHS, SEGMENTER_EPOCHS, for_segmenter, training
from cyca.stages.augment_setup import AugmentRecipe
from cyca.stages.fit import Train
from cyca.stages.model_run import Recipes
from cyca.tasks.training import Defaults

_CLASSIFIER = Defaults(
    CLASSIFIER.small | {"steps": 1000, "batch_size": 64, "smooth_ascent": True},
    CLASSIFIER.large | {"steps": 200, "batch_size": 16, "ascent_steps": 5},
)
_SEGMENTER = for_segmenter(500, 200, {"ascent_steps": 5, "domain_images": 64})
# The ascent changes pixels, so no frozen layer's output can be cached.
TRAIN: Recipes = {
    "classifier": training(Train(Mada, _CLASSIFIER, least_epochs=CLASSIFIER_EPOCHS), caches=False),
    "segmenter": training(Train(Mada, _SEGMENTER, least_epochs=SEGMENTER_EPOCHS), caches=False),
}
AUGMENT = AugmentRecipe(lambda strength: {"gamma": 5 * strength}, autoencoders=True)

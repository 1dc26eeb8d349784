"""ADDA (Tzeng et al., 2017), and the two other points of its framework that have names.

The losses are in methods/adda.py.
"""

from cyca.config.load import Table
from cyca.methods.adda import Adda
from cyca.methods.supervised import Supervised
from cyca.recipes import default, plain
from cyca.stages.base import Recipe
from cyca.stages.conclude import Select
from cyca.stages.estimate import SelectClassifier
from cyca.stages.fit import Adapt, KeepSourceModel, TrainSourceModel
from cyca.stages.model_run import Recipes
from cyca.stages.prepare import Prepare
from cyca.tasks.training import Defaults

# The papers' source networks have little or no batch norm.
_SOURCE = Defaults(plain.CLASSIFIER.small | {"learning_rate": 1e-3, "weight_decay": 0.02}, plain.CLASSIFIER.large)
_SHARED_RATES = {"learning_rate": 1e-3, "discriminator_rate": 1e-3}


def on_features(small: Table, framework: Table) -> Defaults:
    large = {"steps": 500, "batch_size": 32, "learning_rate": 1e-5, "discriminator_widths": (1024, 1024)}
    common = {"weight_decay": 0} | framework
    return Defaults({"steps": 3000, "batch_size": 128} | small | common, large | common)


def on_pixels(loss: str) -> Defaults:
    """CyCADA's feature stage for GTA5, at a tenth of its weight: more imposes the source's class frequencies."""
    discriminator = {"discriminator_widths": (512, 256), "gate": 0.6, "gate_window": 100}
    framework = {"sharing": "tied", "reads": "logits", "loss": loss, "alignment": 0.01, "learning_rate": 2e-4}
    return plain.for_segmenter(850, 450, discriminator | framework)


def _recipes(classifier: Defaults, segmenter: Defaults) -> Recipes:
    return {
        "classifier": Recipe(
            Prepare(),
            TrainSourceModel(Supervised, _SOURCE),  # M_s and C, eq. 9
            KeepSourceModel("plain"),
            Adapt(Adda, classifier),  # D and M_t, eq. 9
            SelectClassifier(),
        ),
        "segmenter": Recipe(
            Prepare(),
            TrainSourceModel(Supervised, default.SEGMENTER, augments=True),
            KeepSourceModel("default"),
            Adapt(Adda, segmenter, least_epochs=plain.SEGMENTER_EPOCHS),
            Select(),
        ),
    }


ADDA = _recipes(on_features({"learning_rate": 1e-4}, {}), on_pixels("inverted"))
DANN = _recipes(on_features(_SHARED_RATES, {"sharing": "tied", "loss": "minimax"}), on_pixels("minimax"))
CONFUSION = _recipes(on_features(_SHARED_RATES, {"sharing": "tied", "loss": "confusion"}), on_pixels("confusion"))

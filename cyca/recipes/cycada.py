"""CyCADA (Hoffman et al., 2018). Its objective, eq. 6, is trained in stages, as the authors do.

| Term                         | Equation | Stage                               | Step                  |
|------------------------------|----------|-------------------------------------|-----------------------|
| L_task(f_S, X_S, Y_S)        | 1        | TrainSourceModel                    | methods/supervised.py |
| L_GAN on images, both ways   | 2        | TrainTranslator                     | methods/cyclegan.py   |
| L_cyc                        | 3        | TrainTranslator                     | methods/cyclegan.py   |
| L_sem                        | 4        | TrainTranslator                     | methods/cyclegan.py   |
| L_task(f_T, G(X_S), Y_S)     | 1        | TrainOnTranslated                   | methods/supervised.py |
| L_GAN on features            | 5        | Adapt                               | methods/adda.py       |
"""

from cyca.methods.adda import Adda
from cyca.methods.supervised import Supervised
from cyca.recipes import adda, default, plain
from cyca.stages.base import Recipe
from cyca.stages.conclude import Select
from cyca.stages.estimate import SelectClassifier
from cyca.stages.fit import Adapt, KeepSourceModel, TrainSourceModel
from cyca.stages.generators import FindRegions, TrainGenerators, TrainLabeler
from cyca.stages.model_run import Recipes
from cyca.stages.prepare import Prepare
from cyca.stages.translate_source import TrainOnTranslated, TrainTranslator
from cyca.tasks.training import Defaults
from cyca.translation.setup import GeneratorDefaults

_GENERATORS = GeneratorDefaults({"identity": 0, "semantic": 1}, small={"cycle": 1})  # as in the authors' digit runs
TRANSLATOR = Recipe(TrainLabeler(required=True), FindRegions(), TrainGenerators(_GENERATORS))


def _cycada(task: Defaults, features: Defaults, select: type[Select], least_epochs: int = 0) -> Recipe:
    return Recipe(
        Prepare(),
        TrainSourceModel(Supervised, task, augments=True),
        KeepSourceModel("default", writes_given=True),
        TrainTranslator("cycada"),
        TrainOnTranslated(Supervised, task, augments=True),
        Adapt(Adda, features, least_epochs=least_epochs, kept_as="aligned"),
        select(candidates=2),
    )


_GATED = adda.on_features({"steps": 800, "learning_rate": 1e-4}, {"gate": 0.6, "reads": "logits"})
ADAPT: Recipes = {
    "classifier": _cycada(default.CLASSIFIER, _GATED, SelectClassifier),
    "segmenter": _cycada(default.SEGMENTER, adda.on_pixels("inverted"), Select, plain.SEGMENTER_EPOCHS),
}

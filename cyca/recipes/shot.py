"""SHOT (Liang et al., 2020), the published baseline for adapting a model without its source.

The losses are in methods/shot.py. --src, if it is given, only trains a model where there is none, and helps the guard.
"""

from cyca.methods.shot import Shot
from cyca.methods.supervised import Supervised
from cyca.recipes.plain import FINE_TUNING, FROM_NOTHING
from cyca.stages.base import Recipe
from cyca.stages.estimate import SelectClassifier
from cyca.stages.fit import Adapt, KeepSourceModel, TrainSourceModel
from cyca.stages.model_run import Recipes
from cyca.stages.prepare import Prepare
from cyca.stages.teach import StandIn
from cyca.tasks.training import Defaults

_SMOOTHED = {"smoothing": 0.1}  # the paper's, on the source
_SHOT = Defaults(
    {"steps": 2000, "learning_rate": 1e-3, "pseudo_labels": 0.1},
    {"steps": 200, "batch_size": 32, "learning_rate": 4e-5},
)
ADAPT: Recipes = {
    "classifier": Recipe(
        StandIn(),
        Prepare(),
        TrainSourceModel(Supervised, Defaults(FROM_NOTHING | _SMOOTHED, FINE_TUNING | _SMOOTHED)),
        KeepSourceModel("plain"),
        Adapt(Shot, _SHOT),
        SelectClassifier(),
    )
}

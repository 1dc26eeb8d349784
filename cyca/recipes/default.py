"""cyca's own recipes, which do best on the benchmarks."""

from dataclasses import replace

from cyca.methods.distillation import Distillation, MaskDistillation
from cyca.methods.mean_teacher import MeanTeacher
from cyca.methods.redrawing import Redrawing
from cyca.methods.self_training import SelfTraining
from cyca.methods.supervised import Supervised
from cyca.recipes.plain import CLASSIFIER_EPOCHS, FINE_TUNING, FROM_NOTHING, SEGMENTER_EPOCHS, for_segmenter, training
from cyca.stages import label_target
from cyca.stages.augment_setup import AugmentRecipe
from cyca.stages.base import Recipe
from cyca.stages.conclude import Score, Select
from cyca.stages.copy_teacher import AskTeacher, TrainCopy
from cyca.stages.estimate import SelectClassifier
from cyca.stages.estimate_masks import SelectSegmenter
from cyca.stages.fit import Adapt, FitHead, KeepSourceModel, Train, TrainSourceModel
from cyca.stages.generators import FindRegions, TrainGenerators, TrainLabeler
from cyca.stages.label_target import DistilMasks, LabelFrames, PrepareSource, TrainFirstModel, TrainTutor
from cyca.stages.model_run import ModelContext, Recipes
from cyca.stages.one_generator import HoldOutImages, TrainOneGenerator
from cyca.stages.prepare import HoldOut, Prepare, TryHead
from cyca.stages.teach import AskTeachers, Distil, StandIn, TeachHead, is_taught
from cyca.tasks.training import Defaults
from cyca.translation.setup import GeneratorDefaults

CLASSIFIER = Defaults(FROM_NOTHING | {"ascent_share": 0.125}, FINE_TUNING)
_DETAILED = {"dice": 1, "balance": 0.25}
_FINE = {"steps": 3000, "batch_size": 4, "learning_rate": 8e-3, "muon": 0.3, "balance": 0}
SEGMENTER = for_segmenter(1200, 600, {}, detailed=_DETAILED | _FINE)
TRAIN: Recipes = {
    "classifier": Recipe(
        HoldOut(),
        TryHead(),
        Prepare(),
        Train(Supervised, CLASSIFIER, augments=True, least_epochs=CLASSIFIER_EPOCHS, stops_early=True),
        Score(),
    ),
    "segmenter": training(Train(Supervised, SEGMENTER, augments=True, least_epochs=SEGMENTER_EPOCHS)),
}

_SELF_TRAINING = Defaults(
    {"steps": 2100},
    FINE_TUNING | {"steps": 200, "fitted_teacher": True, "confidence": 0.7, "source_first": 0},
)
_MEAN_TEACHER = for_segmenter(
    700,
    450,
    {"discriminator_widths": (64, 64), "gate_window": 20, "balance": 0.5},
    frozen={"target_balance": 0.1, "balance": 0.4},
    detailed=_DETAILED | {"steps": 900, "learning_rate": 4e-3},
)
# These two, and the ascent, prepare a model for unseen domains, but self-training ends worse with them.
_PREPARE = Prepare(leaves_out=("clutter", "stroke"))


def _trains_layers(context: ModelContext) -> bool:
    return not context.training.has_linear_head_alone(context.model)


_TAUGHT = Recipe(
    AskTeachers(),
    replace(_PREPARE, when=_trains_layers),
    Distil(Distillation, Defaults(FROM_NOTHING, FINE_TUNING | {"steps": 150}), augments=True),
    TeachHead(),
    SelectClassifier(calibrates=True),
)
_WITHOUT_SOURCE = {"source_fades": True, "alignment": 0, "source_first": 0}
_MUON = {"muon": 0.6, "weight_decay": 0.3, "batch_size": 32}
_SOURCE_FREE = Recipe(
    StandIn(),
    _PREPARE,
    KeepSourceModel("default"),
    Adapt(
        SelfTraining,
        Defaults(_SELF_TRAINING.small | _WITHOUT_SOURCE | _MUON, _SELF_TRAINING.large | _WITHOUT_SOURCE),
        augments=True,
    ),
    SelectClassifier(calibrates=True),
)
# A fine class fills no cell of the backbone's, so it cannot be pasted.
_STUDENT = for_segmenter(
    600,
    400,
    {"balance": 0.2},
    detailed=_FINE | {"steps": 600, "learning_rate": 3e-3, "mixing": 0},
    large={"balance": 0.35, "dice": 0.5, "muon": 0.3},
)
_TAUGHT_MASKS = Recipe(
    PrepareSource(),
    TrainFirstModel(Supervised, SEGMENTER, augments=True),
    KeepSourceModel("default"),
    TrainTutor(),
    LabelFrames(),
    DistilMasks(MaskDistillation, _STUDENT, augments=True),
    SelectSegmenter(),
)
ADAPT: Recipes = {
    "classifier": Recipe(
        _PREPARE,
        TrainSourceModel(Supervised, Defaults(FROM_NOTHING, FINE_TUNING), augments=True),
        KeepSourceModel("default"),
        Adapt(
            SelfTraining,
            _SELF_TRAINING,
            augments=True,
            when=lambda context: not (context.settings.fitted_teacher and context.model.trains_head_alone),
        ),
        FitHead(when=lambda context: context.settings.fitted_teacher),
        SelectClassifier(calibrates=True),
        head_may_do=True,
        instead=[(is_taught, _TAUGHT), (lambda context: not context.has_source, _SOURCE_FREE)],
    ),
    "segmenter": Recipe(
        Prepare(),
        TrainSourceModel(Supervised, SEGMENTER, augments=True),
        KeepSourceModel("default"),
        TrainTutor(),
        LabelFrames(teaches_alone=False),
        Adapt(MeanTeacher, _MEAN_TEACHER, augments=True, least_epochs=SEGMENTER_EPOCHS),
        Select(),
        instead=[(label_target.is_taught, _TAUGHT_MASKS)],
    ),
}

_GENERATORS = GeneratorDefaults(
    always={"identity": 0, "cycle": 2, "semantic": 0.2, "regions": 10, "critic_norm": False, "pool": 0},
    small={"cycle": 1, "semantic": 1},
    by_family={
        "light": {"halo": 200, "cycle_slack": 0.1, "moments": 4, "warm_up": 0.1, "learning_rate": 1.5e-4},
        "resnet": {"anchor": 10},
    },
    for_photos="light",
    for_classes="redraw",
)
# Classes hold the content in place, so change may come cheap.
_REDRAWING = GeneratorDefaults(
    {"steps": 4000, "muon": 0.4},
    with_classes={"steps": 2000, "change": 0.03},
)
_REDRAW = Recipe(
    TrainLabeler(),
    HoldOutImages(),
    FindRegions(),
    TrainOneGenerator(_REDRAWING, Redrawing, ("redraw",)),
)
TRANSLATOR = Recipe(
    TrainLabeler(),
    FindRegions(),
    TrainGenerators(_GENERATORS),
    instead=[(lambda context: context.shapes[0].family == "redraw", _REDRAW)],
)
COPY = Recipe(AskTeacher(), TrainCopy({"steps": 2000, "batch_size": 1, "crop": 512, "learning_rate": 6e-4, "muon": 1}))

# Random transforms do what the auto-encoder's term is for.
AUGMENT = AugmentRecipe(
    lambda strength: {"ascent_steps": 1, "ascent_levels": 4 * strength, "ascent_cells": 2, "beta": 0}, transforms=True
)

"""CUT (Park et al., 2020). Its other settings are the defaults in methods/cut.py."""

from cyca.methods.cut import Cut
from cyca.stages.base import Recipe
from cyca.stages.generators import FindRegions, TrainLabeler
from cyca.stages.one_generator import HoldOutImages, TrainOneGenerator
from cyca.translation.setup import GeneratorDefaults

_PAPER = GeneratorDefaults({"batch_size": 1, "crop": 256, "learning_rate": 2e-4, "average_decay": 0})
TRANSLATOR = Recipe(TrainLabeler(), HoldOutImages(), FindRegions(), TrainOneGenerator(_PAPER, Cut, ("resnet",)))

"""CycleGAN (Zhu et al., 2017). Its settings are the defaults in methods/cyclegan.py."""

from cyca.stages.base import Recipe
from cyca.stages.generators import FindRegions, TrainGenerators, TrainLabeler
from cyca.translation.setup import GeneratorDefaults

TRANSLATOR = Recipe(TrainLabeler(), FindRegions(), TrainGenerators(GeneratorDefaults()))

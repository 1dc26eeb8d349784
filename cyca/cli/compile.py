"""`python -m cyca.cli.compile`: compile the CPU's kernels now, so that no job has to wait for them or do without."""

import sys

from cyca.inference.precision import probe_image
from cyca.inference.speeds import CPU
from cyca.models.compiled.store import are_compiled, kernel_folder
from cyca.models.generators import GeneratorShape, build_generator
from cyca.translation.runtime.translator import Translator

# Between them, they have a layer for every kernel.
SHAPES = GeneratorShape(width=8, depth=1, blur_down=True), GeneratorShape(family="light", width=8, depth=1, norm="none")


def compile_kernels() -> None:
    image = probe_image(128, 128)
    for shape in SHAPES:
        translator = Translator(build_generator(shape).initialise(0).requires_grad_(False), CPU)
        usual = translator.choose(translator.precisions_for(image[0].numpy()))
        for precision in usual, "float32":  # tiny images need the second
            translator(image, precision)


if __name__ == "__main__":
    if kernel_folder() is None:
        sys.exit("Error: there is no place for the kernels. Set CYCA_CACHE to a folder that can be written.")
    compile_kernels()
    print(f"The kernels are in {kernel_folder()}." if are_compiled() else "No kernels are needed or work here.")

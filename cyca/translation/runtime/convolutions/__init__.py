"""The back ends of a layer's convolution. Each is one file here, and one entry in `BACKENDS`."""

from typing import Protocol

from cyca.models.ops import Layer
from cyca.translation.runtime.convolutions.compiled import Compiled
from cyca.translation.runtime.convolutions.floating import Floating
from cyca.translation.runtime.convolutions.int8 import Int8
from cyca.translation.runtime.features import Features
from cyca.translation.runtime.routes import Route


class Backend(Protocol):
    def __init__(self, layer: Layer, route: Route) -> None:
        """Prepare the weights."""

    @staticmethod
    def supports(layer: Layer, route: Route) -> bool: ...

    def __call__(self, *parts: Features) -> Features:
        """The padded convolution of maps that are joined on their channels, with no bias or norm."""


BACKENDS: list[type[Backend]] = [Compiled, Int8, Floating]


def backend_for(layer: Layer, route: Route) -> Backend:
    """The first that supports it."""
    return next(backend for backend in BACKENDS if backend.supports(layer, route))(layer, route)

"""Opaque defences that declare nothing, each with the figure of an adaptive attack written for it alone.

They are miniatures around the shipped CIFAR-10 networks, in the manner of the papers named and not reproductions.
"""

from . import athalye2018, croce2022, numerics, tramer2020
from .case import CASES

__all__ = ["CASES", "athalye2018", "croce2022", "numerics", "tramer2020"]

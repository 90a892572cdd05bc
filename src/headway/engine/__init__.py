"""Running the one model definition quickly, without gradients.

Read in this order: inference (what is chosen when), engine, panels, tape, pages. All but the first
import Numba, and are themselves imported only when they are needed. A GPU uses graphs and slots.
"""

from headway.engine.inference import Inference, keep, release, straight_to_engine

__all__ = ["Inference", "keep", "release", "straight_to_engine"]

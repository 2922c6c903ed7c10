"""This process's engines: the state of each, finding them, and the events in their life."""

from .events import CONSTRUCTION, DESTRUCTION, TRAINING, Call
from .registry import State
from .wrapping import apply_on_import, wrap

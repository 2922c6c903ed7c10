"""Freeing autograd graphs. A finished one still holds every parameter; an unfinished one, its activations too."""

from .._compat import autograd
from . import frames
from .target import Target


def release_graphs(target: Target) -> None:
    frames.clear_inside({*target.part_ids, *map(id, target.modules)}, {"torch", "deepspeed", "deepspeed_clean"})
    # The last loss is usually all that holds a graph, and knowing it saves a search of the heap.
    for facts in target.engines:
        if (loss := autograd.last_loss(facts.engine)) is not None:
            autograd.cut_off(loss)
    if target.engines and any(map(autograd.is_in_a_graph, target.params)):
        tensors, nodes = autograd.computed_from(target.params)
        for node in nodes:  # Views keep their graphs, so those are emptied too.
            autograd.empty_node(node)
        for tensor in tensors:
            autograd.cut_off(tensor)

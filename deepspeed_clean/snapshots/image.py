"""An image of a graph of objects, containers and tensors, which can be written back over that graph.

It knows no optimizer. Whatever is still part of the graph is changed in place, so that references from outside stay
right. Whatever has left it is made again: it may be freed, or be the caller's by now. The image keeps no tensor alive.
"""

import copy
import functools
import operator
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._compat import fp8, partitions, pytorch, training_state
from ..errors import OptionError
from ..memory import copying
from .storages import SavedStorage, View, check_room

Root = tuple[object, Collection[str] | None]  # An object, and the attributes that count. None: all.
Follows = Callable[[object], bool]  # Whether the attributes of an object that is met on the way are state.

_ENGINE_STATE = training_state.holds_state
_DICTIONARIES = frozenset({dict, OrderedDict, defaultdict, Counter})
_SEQUENCES = frozenset({list, tuple, deque, set})
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size, torch.device})


def _is_atom(value: object) -> bool:
    return type(value) in _ATOMS or isinstance(value, np.generic)


class Image:
    """A graph's nodes, without its tensors. Its storages must be filled before it can be written."""

    def __init__(self, graph: "Graph") -> None:
        self.roots, self.storages = graph.roots, [saved for saved, _ in graph.storages.values()]


class Writer:
    """One restore of an image. Making it allocates what the live graph no longer has, and changes nothing."""

    def __init__(self, image: Image, live: "Graph") -> None:
        self._roots, self._live, self._made = image.roots, live, dict[_Node, object]()
        self.storages: dict[SavedStorage, torch.UntypedStorage] = {}
        for saved in image.storages:
            _, found = live.storages.get(saved.reference.cdata, (None, None))
            if found is not None and found.nbytes() == saved.size:
                self.storages[saved] = found
        missing = [saved for saved in image.storages if saved not in self.storages]
        check_room((saved.device, saved.size) for saved in missing)
        self.storages.update((saved, saved.allocate()) for saved in missing)

    def write(self) -> None:
        """Write the image over the graph. It can be repeated."""
        self._made.clear()
        pairs = (pair for saved, storage in self.storages.items() for pair in saved.to_write(storage))
        with copying.meanwhile(pairs):
            for root in self._roots:
                self.value(root, None)

    def value(self, node: object, current: object) -> Any:
        """Return what belongs in the place that now has `current`."""
        if not isinstance(node, _Node):
            return node
        if node not in self._made:
            node.write(self._made.setdefault(node, node.target(current, self)), self)
        return self._made[node]

    def is_live(self, thing: object) -> bool:
        return id(thing) in self._live.nodes

    def is_state(self, value: object) -> bool:
        return _is_atom(value) or self.is_live(value)


class _Node:
    def target(self, current: object, writer: Writer) -> object:
        raise NotImplementedError

    def write(self, target: object, writer: Writer) -> None:
        """Fill the object that `target` gave. That is a step of its own because the graph has cycles."""


class _Attributes:
    """An object's attributes. Those that are no state, such as a function or a process group, stay as they are."""

    def __init__(self, names: Collection[str] | None) -> None:
        self.names, self.saved, self.others = names, dict[str, object](), set[str]()

    def chosen(self, thing: object) -> list[str]:
        if self.names is None:
            return [name for name in vars(thing) if not training_state.is_machinery(name)]
        return [name for name in self.names if name in vars(thing)]

    def write(self, target: object, writer: Writer) -> None:
        state = vars(target)
        for name in self.chosen(target):
            if name not in self.saved and name not in self.others and writer.is_state(state[name]):
                del state[name]
        for name, node in self.saved.items():
            state[name] = writer.value(node, state.get(name))


class _Object(_Attributes, _Node):
    def __init__(self, thing: object, names: Collection[str] | None) -> None:
        super().__init__(names)
        self._thing = thing

    def target(self, current: object, writer: Writer) -> object:
        return self._thing


class _Module(_Object):
    """A module's attributes. A function or another object decides what it computes too, and is held, not copied."""

    def __init__(self, thing: object, skipped: Collection[str]) -> None:
        super().__init__(thing, None)
        self._skipped = skipped

    def chosen(self, thing: object) -> list[str]:
        names = (name for name in super().chosen(thing) if name not in self._skipped)
        return [name for name in names if not training_state.belongs_to_hooks(name, vars(thing)[name])]

    def write(self, target: object, writer: Writer) -> None:
        for name in set(self.chosen(target)).difference(self.saved):
            del vars(target)[name]
        super().write(target, writer)


class _Dictionary(_Node):
    """A dictionary, known again by its id and place. Holding it would keep alive tensors that the engine drops."""

    def __init__(self, dictionary: dict[object, object]) -> None:
        self._empty, self.items = copy.copy(dictionary), list[tuple[object, object]]()
        self._empty.clear()
        self._is_plain = bool(dictionary) and all(map(_is_atom, dictionary.values()))
        self._remember(dictionary)

    def _remember(self, dictionary: dict[object, object]) -> None:
        self._id, self._held = id(dictionary), dictionary if self._is_plain else None  # Then no other gets its id.

    def target(self, current: Any, writer: Writer) -> object:
        is_same = id(current) == self._id and type(current) is type(self._empty)
        self._remember(found := current if is_same else copy.copy(self._empty))
        return found

    def write(self, target: Any, writer: Writer) -> None:
        keys = ((writer.value(key, None), node) for key, node in self.items)
        items = {key: writer.value(node, target.get(key)) for key, node in keys}
        target.clear()
        target.update(items)


class _Sequence(_Node):
    """A sequence. If it has changed it is replaced, not overwritten: a scheduler hands its list to the caller."""

    def __init__(self, sequence: Any) -> None:
        self._kind, self.items = type(sequence), list[object]()
        self._make = getattr(self._kind, "_make", self._kind)
        if self._kind is deque:
            self._make = functools.partial(deque, maxlen=sequence.maxlen)

    def target(self, current: Any, writer: Writer) -> object:
        rest = iter(current if type(current) is self._kind else ())
        items = [writer.value(node, next(rest, None)) for node in self.items]
        is_same = type(current) is self._kind and len(current) == len(items) and all(map(operator.is_, current, items))
        return current if is_same else self._make(items)


class _Tensor(_Attributes, _Node):
    def __init__(self, tensor: torch.Tensor, names: Collection[str]) -> None:
        super().__init__(names)
        self._reference, self._requires_grad = weakref.ref(tensor), tensor.requires_grad
        self._labels = {name: value for name, value in vars(tensor).items() if _is_atom(value)}
        self.place: tuple[SavedStorage, View] | None = None  # None if its attributes have its values.
        self.grad: Any = None
        # An optimizer's copy of an FP8 weight is wrapped too, and could not be made again.
        self._held = tensor if fp8.is_wrapper(tensor) and not isinstance(tensor, torch.nn.Parameter) else None

    def target(self, current: object, writer: Writer) -> object:
        tensor = self._reference()
        if self.place is None:
            return tensor
        storage, view = writer.storages[self.place[0]], self.place[1]
        if tensor is None or not writer.is_live(tensor):
            tensor = view.on(storage)
            vars(tensor).update(self._labels)
            self._reference = weakref.ref(tensor)
        elif tensor.untyped_storage() is not storage or View.of(tensor) != view:
            tensor.data = view.on(storage)
        return tensor

    def write(self, target: Any, writer: Writer) -> None:
        super().write(target, writer)
        if target.is_leaf:
            if target.requires_grad != self._requires_grad:
                target.requires_grad = self._requires_grad
            target.grad = writer.value(self.grad, None)


class _Value(_Node):
    """A sparse tensor, saved by value."""

    def __init__(self, value: Any) -> None:
        self._value = copy.deepcopy(value.detach())

    def target(self, current: object, writer: Writer) -> object:
        return copy.deepcopy(self._value)


class _Array(_Node):
    def __init__(self, array: NDArray[np.generic]) -> None:
        self._reference, self._values = weakref.ref(array), array.copy()

    def target(self, current: Any, writer: Writer) -> object:
        array = self._reference()
        if array is None or array is not current or array.shape != self._values.shape or not array.flags.writeable:
            return self._values.copy()
        array[...] = self._values
        return array


class _Generator(_Node):
    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._state = generator, generator.get_state()

    def target(self, current: object, writer: Writer) -> object:
        return self._generator.set_state(self._state)


class Graph:
    """What can be reached from some objects and tensors now. It copies no tensor's values."""

    def __init__(
        self,
        roots: Iterable[Root],
        modules: Mapping[torch.nn.Module, Collection[str]],
        tensors: Iterable[torch.Tensor],
        ignored: Iterable[torch.Tensor],
    ) -> None:
        """`modules` has, for each, the attributes that do not count."""
        self._ignored = set(map(id, ignored))
        self.nodes: dict[int, tuple[_Node, object]] = {}  # With the object, so that its id stays its own.
        self.storages: dict[int, tuple[SavedStorage, torch.UntypedStorage]] = {}
        self.roots = [*map(self._node, tensors), *(self._object(thing, names) for thing, names in roots)]
        self.roots += [self._module(module, skipped) for module, skipped in modules.items()]

    def _object(self, thing: object, names: Collection[str] | None, follows: Follows = _ENGINE_STATE) -> _Object:
        node = _Object(thing, names)
        if names is None:
            self.nodes[id(thing)] = node, thing
        self._attributes(node, thing, follows)
        return node

    def _module(self, module: torch.nn.Module, skipped: Collection[str]) -> _Module:
        node = _Module(module, skipped)
        node.saved = {name: self._node(vars(module)[name], training_state.is_record) for name in node.chosen(module)}
        return node

    def _attributes(self, node: _Attributes, thing: object, follows: Follows) -> None:
        for name in node.chosen(thing):
            is_deep = name in training_state.DEEP and follows is not training_state.is_record
            inner = training_state.has_attributes if is_deep else follows
            found = self._node(vars(thing)[name], inner, training_state.is_scratch(thing, name))
            if isinstance(found, _Node) or _is_atom(found):
                node.saved[name] = found
            else:
                node.others.add(name)

    def _node(self, value: Any, follows: Follows = _ENGINE_STATE, is_scratch: bool = False) -> object:
        """Return the value's node, or the value itself if it cannot change or is no state."""
        kind = type(value)
        if kind in _ATOMS or id(value) in self._ignored:
            return value
        if id(value) in self.nodes:
            return self.nodes[id(value)][0]
        node: Any
        if issubclass(kind, torch.Tensor) and value.layout is torch.strided:
            return value if value.is_meta else self._tensor(value, is_scratch)
        if kind in _DICTIONARIES:
            self.nodes[id(value)] = (node := _Dictionary(value)), value
            node.items = [(self._node(key), self._node(each, follows, is_scratch)) for key, each in value.items()]
        elif kind in _SEQUENCES or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            self.nodes[id(value)] = (node := _Sequence(value)), value
            node.items = [self._node(each, follows, is_scratch) for each in value]
        elif issubclass(kind, torch.Tensor):
            self.nodes[id(value)] = (node := _Value(value)), value
        elif kind is np.ndarray and value.flags.writeable:
            self.nodes[id(value)] = (node := _Array(value)), value
        elif kind is torch.Generator:
            self.nodes[id(value)] = (node := _Generator(value)), value
        else:
            return self._object(value, None, follows) if follows(value) else value
        return node

    def _tensor(self, tensor: torch.Tensor, is_scratch: bool) -> _Tensor:
        is_ordinary = pytorch.is_ordinary(tensor)
        inner = [] if is_ordinary else pytorch.names_of_inner_tensors(tensor)
        if not (is_ordinary or (inner and isinstance(tensor, torch.nn.Parameter)) or fp8.is_wrapper(tensor)):
            raise OptionError(f"A {type(tensor).__name__} has no memory of its own that a snapshot could copy.")
        self.nodes[id(tensor)] = (node := _Tensor(tensor, (*training_state.OF_TENSORS, *inner))), tensor
        is_sharded = partitions.is_partitioned(tensor)
        if is_ordinary and not is_sharded:
            if (key := pytorch.storage_id(tensor)) not in self.storages:
                self.storages[key] = SavedStorage(tensor), tensor.untyped_storage()
            node.place = saved, view = self.storages[key][0], View.of(tensor)
            if not is_scratch:
                saved.include(view)
        if tensor.is_leaf and not is_sharded:
            node.grad = self._node(tensor.grad)
        self._attributes(node, tensor, _ENGINE_STATE)
        return node

"""Follows each of the checkpoint's tensors, through views and conversions, into the model's parameters."""

import json
import re
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import _TYPES
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
DTYPES = _TYPES | {"F8_E8M0": torch.float8_e8m0fnu}
EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
ASKS_FOR_VALUES = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)


class WriteTracker(TorchDispatchMode):
    """`loaded` are the tensors that earlier ranks took. Of the routed experts among them, this rank is given one of
    each kind and shape, which tells as much as all of them would."""

    def __init__(self, model: torch.nn.Module, loaded: Collection[str]) -> None:
        super().__init__()
        self.given: set[str] = set()
        self.read_by_value: set[str] = set()  # as some scales are. The answer is always 1, or True
        self._model, self._loaded = model, loaded
        self._stand_ins: set[str] = set()  # the experts' tensors that are given in place of others too
        self._loading: str | None = None  # the tensor that the loader was last given, until it has had them all
        self._kept = [*model.buffers(), *model.parameters()]  # so that no storage's identity is used again
        self._owned = set(map(_storage, self._kept))
        self._stored: dict[int, str] = {}  # the checkpoint's tensors, by storage
        self._origins: dict[int, frozenset[str]] = {}  # those that a storage was made from
        self._reach: dict[str, float] = {}  # how far into each the loader has read
        self._regions: dict[int, dict[Any, int]] = defaultdict(dict)  # the bytes of each write, by storage and view
        self._sources: dict[int, set[str]] = defaultdict(set)
        self._casts: dict[str, tuple[str, ...]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard costs more than the tracking

    def meta_tensors(self, files: Iterable[str], *_: object, **__: object) -> Iterator[tuple[str, torch.Tensor]]:
        """In place of vLLM's reader of safetensors files."""
        kinds: dict[object, str] = {}
        for path in sorted(files):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                tensors = dict(self._tensors_in(Path(path), kinds))
            for name, tensor in tensors.items():
                self.given.add(name)
                self._loading = name
                yield name, tensor
        self._loading = None

    def _tensors_in(self, path: Path, kinds: dict[object, str]) -> Iterator[tuple[str, torch.Tensor]]:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name in sorted(header.keys() - {"__metadata__"}):
            dtype, shape = header[name]["dtype"], header[name]["shape"]
            first = kinds.setdefault((EXPERT.sub("", name), dtype, *shape), name) if name in self._loaded else name
            if first != name:
                self._stand_ins.add(first)
                continue
            tensor = torch.empty(shape, dtype=DTYPES[dtype], device="meta")
            self._stored[_storage(tensor)] = name
            self._derive(tensor, frozenset({name}))
            yield name, tensor

    def tensor_behind(self, error: BaseException) -> str | None:
        """A loader that collects the tensors first has the one that it is working on among its variables."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        held = (each for frame in reversed(frames) for each in frame.f_locals.values() if type(each) is torch.Tensor)
        return self._loading or next((min(names) for each in held if (names := self._names_in(each))), None)

    def summary(self) -> dict[str, Any]:
        parameters, sources = [], dict(self._sources)
        for name, parameter in self._model.named_parameters():
            storage = _storage(parameter)
            assigned = self._names_in(parameter)  # `parameter.data = tensor` passes no operator
            is_whole = assigned or parameter.nbytes == 0
            share = 1.0 if is_whole else sum(self._regions[storage].values()) / parameter.nbytes
            names = sorted(assigned.union(sources.pop(storage, ())))
            known = min(share, 1.0) if self._stand_ins.isdisjoint(names) else None
            method = getattr(self._model.get_submodule(name.rpartition(".")[0]), "quant_method", None)
            record = {"name": name, "shape": parameter.shape, "share": known, "sources": names}
            parameters.append(record | {"weight_only": getattr(method, "use_a16", False) is True})
        attributes = (
            each for module in self._model.modules() for each in (*module._buffers.values(), *vars(module).values())
        )
        kept = (self._names_in(each) for each in attributes if isinstance(each, torch.Tensor))
        return {
            "parameters": parameters,
            "otherwise_used": sorted(self.read_by_value.union(*sources.values(), *kept)),
            "cut": {name: reach for name, reach in self._reach.items() if reach < 1},
            "casts": self._casts,
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            inputs = _tensors_among(*args, *kwargs.values())
            names = frozenset[str]().union(*map(self._read, inputs))
            if op in ASKS_FOR_VALUES and any(tensor.is_meta for tensor in inputs):
                self.read_by_value |= names
                return torch.ones((), dtype=args[0].dtype, device="cpu").item() if len(inputs) == 1 else True
            result = _run(op, args, kwargs)
            if op._schema.is_mutable and isinstance(args[0], torch.Tensor) and _storage(args[0]) in self._owned:
                self._note_write(args[0], names, args[1] if op is aten.copy_.default else None)
            elif names:
                for tensor in _tensors_among(result):
                    self._derive(tensor, names)
            return result

    def _names_in(self, tensor: torch.Tensor) -> frozenset[str]:
        return self._origins.get(_storage(tensor), frozenset())

    def _read(self, view: torch.Tensor) -> frozenset[str]:
        if (name := self._stored.get(_storage(view))) and view.numel():
            last = view.storage_offset() + sum(
                (size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True)
            )
            reach = (last + 1) * view.element_size() / view.untyped_storage().nbytes()
            self._reach[name] = max(reach, self._reach.get(name, 0))
        return self._names_in(view)

    def _derive(self, tensor: torch.Tensor, names: frozenset[str]) -> None:
        self._origins[_storage(tensor)] = self._names_in(tensor) | names
        self._kept.append(tensor)

    def _note_write(self, view: torch.Tensor, names: frozenset[str], copied: torch.Tensor | None) -> None:
        storage = _storage(view)
        if not names and self._loading in self.read_by_value:  # as in `parameter.fill_(scale.item())`
            names = frozenset({self._loading})
        if not (names or self._sources[storage]):  # a fill counts only as the padding after a real write
            return
        self._sources[storage] |= names
        self._regions[storage][view.storage_offset(), view.shape, view.stride()] = view.nbytes
        if copied is not None and copied.dtype != view.dtype:
            dtypes = tuple(str(each.dtype).removeprefix("torch.") for each in (copied, view))
            self._casts |= dict.fromkeys(names, dtypes)


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A meta tensor has no values to move, so it stays where it is."""
    if op is aten.copy_.default and args[1].is_meta:
        if args[1].shape != args[0].shape:
            args[1].expand(args[0].shape)  # raises as the copy would
        return args[0]
    if op is aten._to_copy.default and args[0].is_meta:
        kwargs = kwargs | {"device": args[0].device}
    return op(*args, **kwargs)


def _tensors_among(*values: object) -> list[torch.Tensor]:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
    return [each for each in flat if isinstance(each, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    """The same for a tensor and all its views. On the meta device there are no addresses to go by."""
    return tensor.untyped_storage()._cdata

"""Options(tensors="external"): what state_dict() holds is left out, and bound again from `state_dict=`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from graphpickle._codec.decoder import TORCH_REFUSALS, Decoder, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.graphs.compiled import AwaitedWeights, is_compiled
from graphpickle._codec.registry import Codecs
from graphpickle._codec.tensors.examples import fills
from graphpickle._codec.tensors.fake_world import FakeWorld
from graphpickle._codec.tensors.host_data import saved_as
from graphpickle._codec.tensors.kinds import TensorKinds, with_grad_flags
from graphpickle._codec.tensors.storages import copy_values, storage_bytes, zeroed
from graphpickle._codec.tensors.tensor_loader import View, real_view, with_flags
from graphpickle._codec.tensors.tensor_saver import TensorWriter
from graphpickle._codec.tensors.unused_keys import is_traced_constant
from graphpickle._codec.values.constants import parse_device
from graphpickle._format.schema import External, GradientDtype, TensorHooks
from graphpickle._format.tables import CONJUGATE, DATA, EXTERNAL, META, NEGATIVE, PARAMETER, REQUIRES_GRAD
from graphpickle._torch import pytrees, tensors
from graphpickle.errors import Argument, Phrase, StateDictError, UnsupportedValueError, UsageError

codecs = Codecs()

_LAZY_BITS = CONJUGATE | NEGATIVE
_PASS_WEIGHTS = Phrase("Pass the model's ", Argument("state_dict"), ", or ", Argument("fake", True), ".")


def has_its_weights() -> UsageError:
    applies = ' is for payloads saved with Options(tensors="external"), and this one was not'
    return UsageError(Phrase(Argument("state_dict"), applies), remedy="Leave it out.")


def state_of(root: Any) -> dict[str, Any]:
    """The state_dict entries of the modules and programs in `root`."""
    state: dict[str, Any] = {}
    for holder in _holders(root):
        own = holder.state_dict(keep_vars=True) if isinstance(holder, nn.Module) else holder.state_dict
        if clashes := [key for key, value in own.items() if state.setdefault(key, value) is not value]:
            raise UnsupportedValueError(
                f"two modules hold different tensors under {clashes[0]!r}, which one state_dict cannot supply",
                remedy="Save them apart, or as children of one nn.ModuleDict.",
            )
    return state


def _holders(root: object) -> Iterator[Any]:
    """The modules and programs in nested containers, each once."""
    waiting, seen = [root], set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, nn.Module | torch.export.ExportedProgram):
            yield value
        elif is_compiled(value):
            waiting.append(value.program)
        elif isinstance(value, list | tuple | dict):
            waiting += reversed(value.values() if isinstance(value, dict) else value)


def announce_externals(encoder: Encoder, state: dict[str, Any]) -> None:
    encoder.part(TensorKinds).external_keys.update({id(value): key for key, value in reversed(state.items())})


def leave_out_externals(encoder: Encoder, state: dict[str, Any] | None) -> None:
    """List the keys, and drop the data of each storage that they supply. `state` is None unless the options ask."""
    tables, awaited = encoder.tables, encoder.part(AwaitedWeights)
    if state is None and not awaited:
        return
    state, without_data = {**awaited, **(state or {})}, set(map(id, awaited.values()))
    # A key whose value the module computes, as quantized layers do, has no operand: its data stays in the payload.
    held = {
        key: encoder.operands.get(id(value)) if isinstance(value, torch.Tensor) else None
        for key, value in state.items()
    }
    tables.externals = [
        (key, operand)
        for key, operand in held.items()
        if operand is None or operand < 0 or tables.tag(operand) == "external"
    ]
    supplied = {id(saved_as(value)) for key, value in state.items() if not is_traced_constant(key)}
    kinds: dict[int, int] = {}
    for storage, views in enumerate(encoder.part(TensorWriter).views):
        index = tables.storages[storage]
        kind = tables.storage_kinds[index]
        external = [view for view in views if id(view) in supplied]
        covered = len(external) == len(views) or any(
            fills(view, kind.nbytes) for view in external if kind.source == DATA
        )
        if external and covered and (kind.source == DATA or id(external[0]) in without_data):
            if index not in kinds:
                kinds[index] = len(tables.storage_kinds)
                tables.storage_kinds.append(kind._replace(source=EXTERNAL))
            tables.storages[storage] = kinds[index]


class Externals:
    """The caller's tensors, checked against the payload."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._tables = decoder, decoder.tables
        self._state: Mapping[str, Any] = {}
        self._given: dict[int, Any] = {}  # by operand
        self._operands = dict(decoder.tables.externals or ())  # by key

    def accept(self, state: Mapping[str, Any] | None, views: list[View]) -> None:
        if self._tables.externals is None or (
            state is None and (self._decoder.fake or self._decoder.request.real_constants)
        ):
            return
        self._state = state or {}
        keys: dict[Any, list[str]] = {}  # tied weights have several keys, of which one is enough
        for key, operand in self._tables.externals:
            keys.setdefault(key if operand is None else operand, []).append(key)
        problems = [problem for operand, names in keys.items() if (problem := self._take(operand, names, views))]
        if problems:
            misfit = Phrase(Argument("state_dict"), " does not fit the payload")
            cause = "the payload holds no weights" if state is None else misfit
            raise StateDictError(cause, details=problems, remedy=_PASS_WEIGHTS)

    def _take(self, operand: int | str, keys: list[str], views: list[View]) -> str | None:
        present = [key for key in keys if key in self._state]
        if not present:
            return (
                None if all(map(is_traced_constant, keys)) and self._is_stored(operand) else f"{keys[0]!r} is missing"
            )
        if isinstance(operand, str):
            return None
        if whole := self._tables.view_as(operand, External):
            shape = tuple(map(self._tables.constant, self._tables.items(whole.shape)))
            dtype = f"torch.{self._tables.items(whole.dtype)[0]}"
        else:
            view = views[self._tables.tensor_layouts[~operand]]
            shape, dtype = view.geometry[0], str(view.dtype)
        first = self._given[operand] = self._state[present[0]]
        for key in present:
            given = self._state[key]
            if not isinstance(given, torch.Tensor):
                return f"{key!r} is a {type(given).__name__}, not a tensor"
            if (tuple(given.shape), str(given.dtype)) != (shape, dtype):
                return f"{key!r} is {given.dtype} of shape {tuple(given.shape)}, not {dtype} of shape {shape}"
            if operand < 0 and not self._decoder.fake and not self._has_values(given, operand):
                return f"{key!r} is not an ordinary tensor with data, as the saved one was"
            if operand < 0 and not self._decoder.fake and not _same_values(given, first):
                return f"{key!r} and {present[0]!r} are tied in the payload, but differ"
        return None

    def _has_values(self, given: torch.Tensor, operand: int) -> bool:
        device = self._tables.tensor_storage_kind(operand).device
        return (
            tensors.classify(given) in ("dense", "cast")
            and not tensors.is_fake(given)
            and (device == "meta" or not given.is_meta)
        )

    def _is_stored(self, operand: int | str) -> bool:
        tables = self._tables
        if isinstance(operand, str) or operand >= 0:
            return False
        return tables.tensor_storage_kind(operand).source == DATA

    def bind_storages(self, views: list[View], memories: list[torch.Tensor | None]) -> dict[int, torch.Tensor]:
        """Fill in the external storages. Returns, by operand, the caller's tensors that can be used as they are."""
        if not self._given:
            return {}
        tables, adopted = self._tables, {}
        # The caller's must not gain hooks, or another dtype for their gradients.
        hooked = {row.subject for kind in (TensorHooks, GradientDtype) for _, row in tables.each(kind)}
        groups: dict[int, list[tuple[int, View, torch.Tensor]]] = {}
        for operand, given in self._given.items():
            if operand < 0:
                view = views[tables.tensor_layouts[~operand]]
                groups.setdefault(tables.tensor_storages[~operand], []).append((operand, view, given))
        for storage, group in groups.items():
            kind = tables.storage_kinds[tables.storages[storage]]
            # A model that was traced without weights gets them where they are.
            device = group[0][2].device if kind.source == META else parse_device(kind.device)
            if kind.source != DATA and _fits_in_place(group, kind.nbytes, device):
                memories[storage] = storage_bytes(group[0][2])
                adopted.update(
                    {
                        operand: given
                        for operand, view, given in group
                        if _has_flags(given, view.flags) and operand not in hooked
                    }
                )
                continue
            memory = memories[storage]
            if memory is None or kind.source == META:
                memory = memories[storage] = zeroed(kind.nbytes, [view for _, view, _ in group], device)
            for _, view, given in group:
                copy_values(with_flags(real_view(memory, view), view.flags & _LAZY_BITS), given)
        return adopted

    def whole_tensor(self, key: str) -> Any | None:
        operand = self._operands.get(key)
        return self._given.get(operand) if isinstance(operand, int) else None

    def load_computed_keys(self, root: Any) -> None:
        computed = [key for key, operand in self._tables.externals or () if operand is None and key in self._state]
        for holder in _holders(root) if computed and not self._decoder.fake else ():
            if isinstance(holder, nn.Module):
                state = holder.state_dict()  # for the layers' versions, which it carries
                # Loading rounds a quantized layer's scale, so it is done only where something differs.
                if given := {
                    k: self._state[k] for k in computed if k in state and not _same_leaves(self._state[k], state[k])
                }:
                    state.update(given)
                    holder.load_state_dict(state)


def _same_leaves(a: Any, b: Any) -> bool:
    (first, first_spec), (second, second_spec) = pytrees.flatten(a), pytrees.flatten(b)
    return first_spec == second_spec and all(
        x.dtype == y.dtype and torch.equal(x.cpu(), y.cpu()) if torch.is_tensor(x) and torch.is_tensor(y) else x is y
        for x, y in zip(first, second, strict=True)
    )


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b or a.is_meta or (a.data_ptr(), a.stride(), a.device) == (b.data_ptr(), b.stride(), b.device):
        return True
    first, second = (
        t.detach().cpu().resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8) for t in (a, b)
    )
    return torch.equal(first, second)


def _fits_in_place(group: list[tuple[int, View, torch.Tensor]], nbytes: int, device: torch.device) -> bool:
    """Whether the tensors already lie in one storage as the saved ones did. Views and as_strided depend on that."""
    return len({tensors.storage_identity(given) for _, _, given in group}) == 1 and all(
        (given.shape, given.stride(), given.storage_offset()) == view.geometry
        and CONJUGATE * given.is_conj() | NEGATIVE * given.is_neg() == view.flags & _LAZY_BITS
        and given.untyped_storage().nbytes() >= nbytes
        and given.device.type == device.type
        and device.index in (None, given.device.index)
        for _, view, given in group
    )


def _has_flags(given: torch.Tensor, flags: int) -> bool:
    kind = nn.Parameter if flags & PARAMETER else torch.Tensor
    return type(given) is kind and given.requires_grad == bool(flags & REQUIRES_GRAD)


@codecs.decodes("external")
def _decode_external(
    decoder: Decoder, key: str, shape: Any, dtype: torch.dtype, device: torch.device, flags: int
) -> Any:
    """A tensor that is not one strided view is the caller's own object."""
    if decoder.fake:
        with decoder.part(FakeWorld).mode(), refusal_of("an external tensor", *TORCH_REFUSALS, TypeError):
            return with_grad_flags(torch.empty(shape, dtype=dtype, device=device), flags)
    given = decoder.part(Externals).whole_tensor(key)
    if given is None:
        raise StateDictError(f"{key!r} is missing", remedy=_PASS_WEIGHTS)
    moved = given.to(device)
    same = (moved.requires_grad, tensors.is_parameter(moved)) == (
        bool(flags & REQUIRES_GRAD),
        bool(flags & PARAMETER),
    )
    return moved if same else with_grad_flags(moved.detach(), flags)

"""Which devices a payload uses, and which of them a single `device=` moves."""

import collections

from graphpickle._devices import arguments, autocast
from graphpickle._devices.backends import ANY_ACCELERATOR, BACKENDS, is_accelerator, kind_of
from graphpickle._devices.calls import Invocation, Named, device_values, operator_behind, overloads_behind, short_name
from graphpickle._devices.moves import Moves
from graphpickle._devices.rules.table import built_in_rule
from graphpickle._devices.torch_private.names import OF_ANY_ACCELERATOR, WIDENING_SOFTMAXES
from graphpickle._devices.torch_private.operators import runs_on
from graphpickle._format.tables import Tables


def home_of(name: str) -> str | None:
    """The one type of device on which this function works, or ANY_ACCELERATOR, whichever kernels this build has."""
    operator = operator_behind(name)
    namespace = (operator or "").partition(".")[0].lstrip("_")
    is_atens = namespace == "aten" or name.startswith("torch.Tensor.")
    for backend in BACKENDS.values():
        if namespace in backend.namespaces or any(name.startswith(f"{module}.") for module in backend.modules):
            return backend.kind
        if is_atens and backend.owns_kernel(short_name(name)):
            return backend.kind
    if OF_ANY_ACCELERATOR.fullmatch(name):
        return ANY_ACCELERATOR
    rule = built_in_rule(name) if operator else None
    return rule.source if rule else None


def _lacks_only_cpu(name: str) -> bool:
    overloads = overloads_behind(name)
    return bool(overloads) and all(not runs_on(op, "cpu") and runs_on(op, "cuda") is not False for op in overloads)


def _widens_softmax(call: Invocation) -> bool:
    is_softmax = (operator_behind(call.name) or "").startswith(WIDENING_SOFTMAXES)
    return is_softmax and call.argument(2, "half_to_float") is True


def functions_in(call: Invocation) -> list[str]:
    """The call's own, then those that it is given, as higher-order operators are."""
    return [call.name, *(value.name for value in (*call.args, *call.kwargs.values()) if isinstance(value, Named))]


class Survey:
    """`tables` has the metadata too, whose fake tensors may be all that tells where a graph ran."""

    def __init__(self, tables: Tables, calls: list[Invocation]) -> None:
        self._bytes: collections.Counter[str] = collections.Counter()
        for index, count in collections.Counter(tables.storages).items():
            kind = tables.storage_kinds[index]
            self._bytes[kind.device] += count * max(kind.nbytes, 1)
        values = set(device_values(tables).values())
        # The type of device that a bare index stood for.
        self.accelerator = min(_accelerators({*self._bytes, *values}), default="cuda")

        self._named = values.union(*(arguments.named_devices(call, self.accelerator) for call in calls))
        names = {name for call in calls for name in functions_in(call)}
        homes = {self.accelerator if home == ANY_ACCELERATOR else home for home in map(home_of, names) if home}
        if any(_lacks_only_cpu(name) for name in names if not home_of(name)) or any(map(_widens_softmax, calls)):
            homes.add(self.accelerator)
        if not self._bytes:  # Beside tensors, a region for another device is one that had no effect.
            homes.update(filter(None, map(autocast.autocast_kind, calls)))
        self._named |= homes - set(map(kind_of, (*self._bytes, *self._named)))

    def moves(self, request: str | dict[str, str]) -> Moves:
        used = {*self._bytes, *self._named}
        if isinstance(request, dict):
            # With no tensor to tell, the graph may have run on any device that the caller names.
            unseen = {source for source in request if kind_of(source) not in map(kind_of, used)}
            return Moves(request, used | (set() if self._bytes else unseen), keeps_indices=True)
        kinds = self._main_kinds()
        unseen = kinds - set(map(kind_of, used))
        return Moves(dict.fromkeys(kinds, request), used | unseen, keeps_indices=False)

    def _main_kinds(self) -> set[str]:
        """Every accelerator moves. The host moves only if the graph's tensors lived there."""
        accelerators = _accelerators({*self._bytes, *self._named})
        holders: collections.Counter[str] = collections.Counter()
        for device, nbytes in self._bytes.items():
            holders[kind_of(device)] += nbytes
        if accelerators & holders.keys() or (accelerators and not holders):
            return accelerators
        return accelerators | {max(holders, key=holders.__getitem__, default="cpu")}


def _accelerators(devices: set[str]) -> set[str]:
    return {kind_of(device) for device in devices if is_accelerator(device)}

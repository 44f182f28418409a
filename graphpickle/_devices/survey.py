"""Which devices a payload uses, and which of them a single `device=` moves."""

import collections
import re

from graphpickle._devices import arguments, autocast
from graphpickle._devices.calls import Call, Named, operator_behind, overloads_behind
from graphpickle._devices.moves import UNNUMBERED, Moves
from graphpickle._devices.presence import kind_of
from graphpickle._devices.rules.table import ANY_ACCELERATOR, built_in_rule
from graphpickle._devices.torch_private.device_operators import runs_on
from graphpickle._format.tables import Tables

# By stable name: what belongs to one backend, whichever kernels this build of torch has.
_HOMES = {
    "cpu": r"torch\.ops\.(_?quantized|mkl|mkldnn|mkldnn_prepacked|onednn|prepacked|sparse)\..*"
    r"|torch\.(ops\.aten\.|_C\._nn\.|Tensor\.)?(\w*(mkldnn|nnpack|fbgemm|_for_cpu|_dyn_quant)|quantized_[lgr])[\w.]*",
    "cuda": r"torch\.cuda\..*|torch\.(ops\.aten\.)?_?(cudnn_(?!is_acceptable)|miopen_|cslt_)[\w.]*",
    "npu": r"(torch\.npu|torch_npu|torch\.ops\.npu)\..*",
    "xpu": r"torch\.xpu\..*",
    "mps": r"torch\.mps\..*|torch\.(ops\.aten\.)?(_?mps_|\w*_for_mps)[\w.]*",
    ANY_ACCELERATOR: r"torch\.ops\.(streams\.|higher_order\.(triton_kernel_|graphsafe_run_)|aten\.record_stream).*"
    r"|torch\.(Tensor\.record_stream|Stream|Event|accelerator\..*|_dynamo\.variables\.streams\..*)",
}
_HOME = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _HOMES.items()))


def home_of(name: str) -> str | None:
    """The one type of device on which this function works, or ANY_ACCELERATOR."""
    if match := _HOME.fullmatch(name):
        return match.lastgroup
    rule = built_in_rule(name) if operator_behind(name) else None
    return rule and rule.source


def _lacks_only_cpu(name: str) -> bool:
    overloads = overloads_behind(name)
    return bool(overloads) and all(not runs_on(op, "cpu") and runs_on(op, "cuda") is not False for op in overloads)


def _widens_softmax(call: Call) -> bool:
    is_softmax = (operator_behind(call.name) or "").startswith(("aten._softmax.", "aten._log_softmax."))
    return is_softmax and call.argument(2, "half_to_float") is True


def functions_in(call: Call) -> list[str]:
    """The call's own, then those that it is given, as higher-order operators are."""
    return [call.name, *(value.name for value in (*call.args, *call.kwargs.values()) if isinstance(value, Named))]


class Survey:
    """`tables` has the metadata too, whose fake tensors may be all that tells where a graph ran."""

    def __init__(self, tables: Tables, calls: list[Call]) -> None:
        self._bytes: collections.Counter[str] = collections.Counter()
        for index, count in collections.Counter(tables.storages).items():
            kind = tables.storage_kinds[index]
            self._bytes[kind.device] += count * max(kind.nbytes, 1)
        entries = {entry[1] for entry in tables.values if entry[0] == "device"}
        accelerators = sorted({kind_of(device) for device in (*self._bytes, *entries)} - set(UNNUMBERED))
        self.accelerator = accelerators[0] if accelerators else "cuda"

        self._named = entries.union(*(arguments.named_devices(call, self.accelerator) for call in calls))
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
        accelerators = set(map(kind_of, (*self._bytes, *self._named))) - set(UNNUMBERED)
        holders: collections.Counter[str] = collections.Counter()
        for device, nbytes in self._bytes.items():
            holders[kind_of(device)] += nbytes
        if accelerators & holders.keys() or (accelerators and not holders):
            return accelerators
        return accelerators | {holders.most_common(1)[0][0] if holders else "cpu"}

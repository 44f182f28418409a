"""Triton's IR, interpreted with NumPy. Integers are signed, and pointers are addresses."""

import functools
import math
import re

import numpy as np

_LOCATION = re.compile(r"\s*loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
DTYPES = {"i1": np.bool_, "bf16": np.float32, "ptr": np.int64}
DTYPES |= {f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}").type for kind in "if" for bits in (16, 32, 64)}
DTYPES["i8"] = np.int8


def _unsigned(value):
    return value.view(f"u{value.itemsize}")


def _on_unsigned(function):
    return lambda *values: function(*map(_unsigned, values))


_ELEMENTWISE = {
    **dict.fromkeys(("addf", "addi", "fadd_rn"), np.add),
    **dict.fromkeys(("subf", "subi", "fsub_rn"), np.subtract),
    **dict.fromkeys(("mulf", "muli", "fmul_rn"), np.multiply),
    **dict.fromkeys(("divf", "precise_divf", "fast_dividef", "fdiv_rn"), np.divide),
    **dict.fromkeys(("remf", "remsi"), np.fmod),
    **dict.fromkeys(("maxsi", "maximumf"), np.maximum),
    **dict.fromkeys(("minsi", "minimumf"), np.minimum),
    **dict.fromkeys(("absf", "absi"), np.abs),
    **dict.fromkeys(("precise_sqrt", "fsqrt_rn"), np.sqrt),
    **dict.fromkeys(("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "fptoui", "fp_to_fp"), np.asarray),
    **dict.fromkeys(("extui", "uitofp"), _unsigned),
    **{"andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor, "negf": np.negative, "pow": np.power},
    **{"shli": np.left_shift, "shrsi": np.right_shift, "shrui": _on_unsigned(np.right_shift), "select": np.where},
    **{"divui": _on_unsigned(np.floor_divide), "remui": _on_unsigned(np.fmod), "maxnumf": np.fmax, "minnumf": np.fmin},
    **{"maxui": _on_unsigned(np.maximum), "minui": _on_unsigned(np.minimum)},
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "mulhiui": _on_unsigned(lambda a, b: a.astype(np.uint64) * b >> np.uint64(32)),
    "fma": lambda a, b, c: a * b + c,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "erf": np.vectorize(math.erf),
}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
_COMPARISONS["ge"] = np.greater_equal
_ATOMICS = {"add": np.add, "fadd": np.add, "max": np.maximum, "min": np.minimum}


def last_type(text):
    """The shape, the element type and what a pointer points to."""
    shape, pointer, element = re.findall(r"(?:tensor<((?:\d+x)+)|(?<![\w%]))(!tt\.ptr<)?(bf16|[if]\d+)\b", text)[-1]
    return tuple(map(int, shape.split("x")[:-1])), "ptr" if pointer else element, element


def _cast(value, element):
    value = np.asarray(value).astype(DTYPES[element], copy=False)
    if element == "bf16":
        bits = value.view(np.uint32)
        value = np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16, np.uint32).view(np.float32)
    return value


class Operation:
    def __init__(self, line):
        results, self.text = re.fullmatch(r"(?:(%[^=]*) = )?(.*)", line).groups("")
        self.results = [
            f"{name}#{index}" if count else name
            for name, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", results)
            for index in range(int(count or 1))
        ]
        self.name = re.match(r'"?([\w.]+)', self.text)[1]
        self.operands = _VALUE.findall(self.text)
        self.regions, self.arguments = [], []

    @functools.cached_property
    def type(self):
        return last_type(self.text)

    def number(self, attribute):
        return int(re.search(rf"\b{attribute} = (-?\d+)", self.text)[1])


def parse(text):
    """The kernel's function."""
    open_operations = [Operation("file")]
    open_operations[0].regions.append([])
    for line in map(str.strip, _LOCATION.sub("", text).splitlines()):
        if line.startswith("^"):
            open_operations[-1].arguments = _VALUE.findall(line)
        elif line.startswith("}") and line.endswith("{"):
            open_operations[-1].regions.append([])
        elif line.startswith("}"):
            open_operations.pop()
        elif line and not line.startswith("#"):
            open_operations[-1].regions[-1].append(operation := Operation(line))
            if line.endswith("{"):
                operation.regions.append([])
                open_operations.append(operation)
    return open_operations[0].regions[0][0].regions[0][0]


class Program:
    """One point of a launch's grid."""

    def __init__(self, values, position, grid, memory):
        self.values, self.position, self.grid, self.memory = dict(values), position, grid, memory

    def run(self, region, names=(), given=()):
        self.values.update(zip(names, given, strict=False))
        for operation in region:
            if operation.name in ("scf.for", "scf.while"):  # Their text also names the values that they bind.
                results = getattr(self, operation.name.replace(".", "_"))(operation)
            else:
                operands = [self.values[name] for name in operation.operands]
                if operation.name.endswith(("return", "yield", "condition")):
                    return operands
                method = getattr(self, operation.name.replace(".", "_"), self.elementwise)
                results = method(operation, *operands)
            self.values.update(
                zip(operation.results, results if isinstance(results, list) else [results], strict=False)
            )
        return []

    def elementwise(self, operation, *operands):
        name = operation.name.partition(".")[2]
        if symbol := re.search(r'symbol = "__nv_(\w+)"', operation.text):
            name = symbol[1] if symbol[1] in _ELEMENTWISE else re.sub(r"f$", "", symbol[1])
        function = _ELEMENTWISE.get(name) or getattr(np, name, None)
        if function is None:
            raise NotImplementedError(operation.text)
        return _cast(function(*operands), operation.type[1])

    def arith_constant(self, operation):
        literal = re.match(r"arith.constant (?:dense<)?([^\s>]+)", operation.text)[1]
        if literal in ("true", "false"):
            return np.full(operation.type[0] if ":" in operation.text else (), literal == "true")
        shape, element, _ = operation.type
        if literal.startswith("0x"):
            bits = int(literal, 16) << (16 if element == "bf16" else 0)
            return np.full(shape, bits, f"u{np.dtype(DTYPES[element]).itemsize}").view(DTYPES[element])
        return _cast(np.full(shape, int(literal) if element[0] == "i" else float(literal)), element)

    def arith_cmpi(self, operation, a, b):
        predicate = operation.text.split()[1].rstrip(",")
        return np.asarray(_COMPARISONS[predicate[-2:]](*(map(_unsigned, (a, b)) if predicate[0] == "u" else (a, b))))

    def arith_cmpf(self, operation, a, b):
        predicate, unordered = operation.text.split()[1].rstrip(","), np.isnan(a) | np.isnan(b)
        return np.where(unordered, predicate[0] == "u", _COMPARISONS[predicate[1:]](a, b))

    def tt_bitcast(self, operation, value):
        return value.view(DTYPES[operation.type[1]])

    arith_bitcast = tt_bitcast

    def tt_get_program_id(self, operation):
        return np.asarray(self.position["xyz".index(operation.text.split()[1])], np.int32)

    def tt_get_num_programs(self, operation):
        return np.asarray(self.grid["xyz".index(operation.text.split()[1])], np.int32)

    def tt_make_range(self, operation):
        return np.arange(operation.number("start"), operation.number("end"), dtype=np.int32)

    def tt_broadcast(self, operation, value):
        return np.broadcast_to(value, operation.type[0])

    def tt_reshape(self, operation, value):
        return value.reshape(operation.type[0])

    tt_splat, tt_expand_dims, tt_unsplat = tt_broadcast, tt_reshape, tt_reshape

    def tt_trans(self, operation, value):
        return value.transpose([int(axis) for axis in re.search(r"array<i32: ([^>]*)>", operation.text)[1].split(",")])

    def tt_join(self, operation, a, b):
        return np.stack([a, b], -1)

    def tt_split(self, operation, value):
        return [value[..., 0], value[..., 1]]

    def tt_dot(self, operation, a, b, total):
        return total + a.astype(total.dtype) @ b.astype(total.dtype)

    def tt_assert(self, operation, holds):
        assert holds.all(), operation.text

    def ignore(self, operation, *operands):
        pass

    llvm_intr_assume = gpu_barrier = ttg_barrier = ignore

    def ub_poison(self, operation):
        return np.zeros(operation.type[0], DTYPES[operation.type[1]])

    def cells(self, operation, addresses, mask=True):
        """This device's memory as the type that an operation points to, and the indices in it."""
        element = re.search(r"!tt\.ptr<(\w+)", operation.text)[1]
        cells = self.memory.view(np.uint16 if element == "bf16" else DTYPES[element])
        indices = np.where(mask, (addresses - cells.ctypes.data) // cells.itemsize, 0)
        if indices.min() < 0 or indices.max() >= len(cells):
            raise MemoryError("an illegal memory access, or one to another device")
        return cells, indices, element == "bf16"

    def tt_addptr(self, operation, addresses, offsets):
        element = re.search(r"!tt\.ptr<\D+(\d+)", operation.text)[1]
        return np.asarray(addresses + offsets.astype(np.int64) * max(int(element) // 8, 1))

    def tt_load(self, operation, addresses, mask=True, other=0):
        cells, indices, is_bf16 = self.cells(operation, addresses, mask)
        found = np.asarray(cells[indices])
        found = np.asarray(found.astype(np.uint32) << 16, np.uint32).view(np.float32) if is_bf16 else found
        return np.where(mask, found, other).astype(found.dtype)

    def tt_store(self, operation, addresses, value, mask=True):
        cells, indices, is_bf16 = self.cells(operation, addresses, mask)
        mask = np.broadcast_to(mask, indices.shape)
        cells[indices[mask]] = np.asarray(value.view(np.uint32) >> 16 if is_bf16 else value)[mask]

    def tt_atomic_rmw(self, operation, addresses, value, mask=True):
        cells, indices, _ = self.cells(operation, addresses, mask)
        mask, before = np.broadcast_to(mask, indices.shape), np.asarray(cells[indices])
        _ATOMICS[operation.text.split()[1].rstrip(",")].at(cells, indices[mask], value[mask])
        return before

    def combine(self, operation, left, right):
        return self.run(operation.regions[0], operation.arguments, [*left, *right])

    def tt_reduce(self, operation, *values):
        values = [np.moveaxis(value, operation.number("axis"), 0) for value in values]
        while len(values[0]) > 1:
            values = self.combine(operation, [v[::2] for v in values], [v[1::2] for v in values])
        return [np.asarray(value[0]) for value in values]

    def tt_scan(self, operation, *values):
        axis, order = operation.number("axis"), -1 if "reverse = true" in operation.text else 1
        values = [np.moveaxis(value, axis, 0)[::order] for value in values]
        for step in (1 << power for power in range(len(values[0]).bit_length() - 1)):
            tails = self.combine(operation, [v[:-step] for v in values], [v[step:] for v in values])
            values = [np.concatenate([value[:step], tail]) for value, tail in zip(values, tails, strict=True)]
        return [np.moveaxis(value[::order], 0, axis) for value in values]

    def scf_if(self, operation, holds):
        return self.run([*operation.regions, []][0 if holds else 1])

    def scf_for(self, operation):
        counter, *rest = operation.operands
        start, stop, step = (self.values[name] for name in rest[:3])
        carried = [self.values[name] for name in rest[4::2]]
        for index in range(start, stop, step):
            carried = self.run(operation.regions[0], [counter, *rest[3::2]], [np.asarray(index, start.dtype), *carried])
        return carried

    def scf_while(self, operation):
        carried = [self.values[name] for name in operation.operands[1::2]]
        while True:
            goes_on, *carried = self.run(operation.regions[0], operation.operands[::2], carried)
            if not goes_on:
                return carried
            carried = self.run(operation.regions[1], operation.arguments, carried)

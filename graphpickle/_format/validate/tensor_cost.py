"""What building a payload's tensors and symbols will take. The weights that a load returns are its job, and free.

sympy's time is hard to foresee, so a load evaluates as little as it can, and the few steps that do are priced high.
"""

from graphpickle._format import schema
from graphpickle._format.budget import BYTE, MICROSECOND, Budget
from graphpickle._format.tables import CONJUGATE, DATA, EXTERNAL, NEGATIVE, Layout, Tables
from graphpickle._format.validate.symbols import SYMPY_FUNCTIONS, TORCH_FUNCTIONS, ExpressionSize

TENSOR = 6 * MICROSECOND

_LAYOUT = 10 * MICROSECOND
_SYMBOLIC_LAYOUT = 100 * MICROSECOND
_DIMENSION = MICROSECOND
_USUAL_RANK = 8
_USUAL_TENSORS = 4  # in the metadata of a node
_REINTERPRETED_VIEW = 300 * MICROSECOND  # of another dtype than its base, so that torch's own operators make it

_EXPRESSION = 25 * MICROSECOND
_OPERAND = 5 * MICROSECOND
_FACT = 10 * MICROSECOND
_PARSED_CHARACTER = 2 * MICROSECOND
_QUESTIONED_PART = 200 * MICROSECOND  # of an expression whose sign sympy is asked for
_EXPANDED_TERM = 10_000 * MICROSECOND
_USUAL_TERMS = 4
_COMPARED_IN_PAIRS = ("Max", "Min", "sympy.Max", "sympy.Min")
_READERS = (schema.Sparse, schema.Jagged, schema.ScriptObject)
_FUNCTIONS = SYMPY_FUNCTIONS | TORCH_FUNCTIONS


def pay_for_checking(tables: Tables, budget: Budget) -> None:
    """What follows from the number and length of the rows, which need not be sound yet."""
    symbols = len(tables.expressions) * _EXPRESSION + sum(map(len, tables.expressions)) * _OPERAND
    facts = (len(tables.facts) + len(tables.symbolic_numbers)) * _FACT
    sources = sum(len(part) for fact in tables.facts if fact[0] == "source" for part in fact if type(part) is str)
    layouts = sum(_LAYOUT + (len(layout.shape) + len(layout.stride)) * _DIMENSION for layout in tables.layouts)
    budget.limits.enforce("max_values", 10 * len(tables.tensor_layouts))  # a tensor takes the memory of ten values
    budget.spend(symbols + facts + sources * _PARSED_CHARACTER + layouts)


def pay_for_expressions(tables: Tables, sizes: list[ExpressionSize], budget: Budget) -> None:
    """Those that sympy evaluates as it builds them."""
    cost = 0
    for (tag, *operands), size in zip(tables.expressions, sizes, strict=True):
        rows = [tables.expressions[operand] for operand in operands] if tag in _FUNCTIONS else []
        if tag in ("Add", "Mul"):  # it takes sums and products apart, and multiplies a number into a sum
            cost += sum(len(row) for row in rows if row[0] in _FUNCTIONS) * (8 if tag == "Mul" else 2) * _OPERAND
        if tag in ("Mul", "Pow") and not size.symbolic:
            cost += size.degree**2 * 2 * _DIMENSION
        has_infinity = tag in ("Add", "Mul") and any(row[0] in ("atom", "float") for row in rows)
        if has_infinity or (tag == "Pow" and rows[0][0] in _FUNCTIONS):
            cost += size.size * _QUESTIONED_PART
        elif tag == "ExprCondPair":  # it folds the Piecewise functions in a condition
            cost += max(0, sizes[operands[-1]].size - 30) ** 2 * _EXPRESSION if operands else 0
    bounds = [bound for kind, _, _, *ends in tables.facts if kind == "range" for bound in ends]
    budget.spend(cost + sum((sizes[bound].size - 1) * 5 * _QUESTIONED_PART for bound in bounds))


def pay_for_tensors(tables: Tables, sizes: list[ExpressionSize], budget: Budget) -> None:
    real = [kind.nbytes if kind.source in (DATA, EXTERNAL) else 0 for kind in tables.storage_kinds]
    budget.limits.enforce("max_tensor_bytes", sum(map(real.__getitem__, tables.storages)))

    in_metadata = len(tables.tensor_layouts) - tables.structure_lengths["tensor_layouts"]
    cost = TENSOR * max(0, in_metadata - _USUAL_TENSORS * sum(len(graph.names) for graph in tables.graphs))
    extra_ranks = [max(0, len(layout.shape) - _USUAL_RANK) for layout in tables.layouts]
    if any(extra_ranks):
        cost += _DIMENSION * sum(map(extra_ranks.__getitem__, tables.tensor_layouts))
    # One prototype is made for each pair of a layout and a kind of storage.
    prices = [_SYMBOLIC_LAYOUT if _symbolic_extents(layout) else _LAYOUT for layout in tables.layouts]
    pairs = set(zip(tables.tensor_layouts, map(tables.storages.__getitem__, tables.tensor_storages), strict=True))
    cost += sum(prices[layout] for layout, _ in pairs)
    budget.spend(cost + _cost_of_reinterpreted_views(tables, sizes))


def _symbolic_extents(layout: Layout) -> list[int]:
    return [extent for extent in (*layout.shape, *layout.stride, layout.offset) if extent < 0]


def _cost_of_reinterpreted_views(tables: Tables, sizes: list[ExpressionSize]) -> int:
    """torch compares their sizes with others, for which sympy multiplies them out."""
    forms = [None if layout.flags & (CONJUGATE | NEGATIVE) else layout.dtype for layout in tables.layouts]
    layouts = tables.tensor_layouts
    pairs = [(layouts[tensor], layouts[tensor - back]) for tensor, back in enumerate(tables.tensor_bases) if back]
    pairs = [(view, base) for view, base in pairs if forms[view] is None or forms[view] != forms[base]]
    if not pairs:
        return 0
    terms = _terms_at_any_depth(tables, sizes)
    cost = len(pairs) * _REINTERPRETED_VIEW
    for layout in {layout for pair in pairs for layout in pair}:
        extents = _symbolic_extents(tables.layouts[layout])
        product = 1  # the number of elements is one of the things compared
        for extent in tables.layouts[layout].shape:
            product *= terms[tables.symbolic_numbers[~extent].expression] if extent < 0 else 1
        for count in (product, *(terms[tables.symbolic_numbers[~extent].expression] for extent in extents)):
            cost += 5 * _QUESTIONED_PART + max(0, count - _USUAL_TERMS) * _EXPANDED_TERM if extents else 0
    return cost


def _terms_at_any_depth(tables: Tables, sizes: list[ExpressionSize]) -> list[int]:
    terms: list[int] = []
    for (tag, *operands), size in zip(tables.expressions, sizes, strict=True):
        inner = max((terms[operand] for operand in operands), default=1) if tag in _FUNCTIONS else 1
        terms.append(max(size.terms, inner) + (len(operands) ** 2 // 8 if tag in _COMPARED_IN_PAIRS else 0))
    return terms


def pay_for_reading_data(tables: Tables, budget: Budget) -> None:
    """Sparse, jagged and packed values read their tensors whole. One pass over each storage is part of the job."""
    readers = schema.tags_of(*_READERS)
    read: set[int] = set()
    nbytes = 0
    for row in map(tables.values.__getitem__, tables.operands_of(*_READERS)):
        for tensor in _tensors_in(tables, row, readers):
            kind, storage = tables.tensor_storage_kind(tensor), tables.tensor_storages[~tensor]
            is_listed = row[0] == schema.Jagged.tag and tensor != schema.Jagged(row).values  # by tolist()
            if kind.source == DATA and (is_listed or (storage in read and row[0] != schema.Jagged.tag)):
                nbytes += kind.nbytes * (4 if is_listed else 1)
            read.add(storage)
    budget.spend(nbytes * BYTE)


def _tensors_in(tables: Tables, row: schema.Row, closed: frozenset[str]) -> set[int]:
    """It does not look inside rows with a `closed` tag."""
    found: set[int] = set()
    waiting = list(row[1:])
    while waiting:
        operand = waiting.pop()
        if type(operand) is int and operand not in found:
            found.add(operand)
            tag = tables.tag(operand)
            waiting += tables.items(operand) if tag in schema.COMPOSITE_TAGS and tag not in closed else ()
    return {operand for operand in found if operand < 0}

"""Payloads whose tables are changed at random and sealed again. The property test and the fuzzer share this."""

import copy
import functools
import traceback
import warnings

import torch
from torch import fx, nn

import graphpickle as gp
from tests.frozen import compiled_cases, compiler_cases
from tests.frozen.cases import FOLDER
from tests.inputs.hard_graphs import CASES
from tests.support.payloads import documents_of, sealed

_NUMBERS = (0, 1, -1, 2, 3, 7, 64, 255, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63))
_OTHERS = (None, True, 0.5, float("nan"), "", "cuda", "meta", "__class__", "a\n1/0", b"", b"\1\0\0\0", [], [[]], {})
_LIMITS = gp.Limits(max_tensor_bytes=1 << 28, max_values=1_000_000, max_decompressed_bytes=1 << 26)
_TRUSTED = ("tests.inputs.hard_graphs", "tests.frozen.cases", "tests.frozen.compiler_cases")
_FROZEN = ("values", "tensors", "symbols")
_SKIPPED = ("deep_chain", "flex_attention_score_mod")


@functools.cache
def seeds():
    """(payload, its decoded frames)"""
    dense = torch.eye(4)
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2), nn.LSTM(2, 2)))
    program = torch.export.export(nn.BatchNorm1d(2), (torch.ones(3, 2),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    objects = [
        *(build() for name, build in CASES.items() if name not in _SKIPPED),
        *(
            program,
            program.module(),
            quantized,
            nn.GRU(2, 2),
            nn.LazyLinear(2),
            nn.utils.spectral_norm(nn.Linear(2, 2)),
        ),
        [dense.to_sparse_bsr((2, 2)), dense.to_mkldnn(), torch.randn(9000), torch.randn(17000).bfloat16()],
        [torch.quantize_per_channel(dense, torch.ones(4), torch.zeros(4), 0, torch.quint8), torch.Generator()],
        [torch.nested.nested_tensor([dense[:1], dense], layout=layout) for layout in (torch.strided, torch.jagged)],
        [
            range(3),
            slice(1),
            2j,
            2**70,
            {1},
            bytearray(2),
            dense.numpy(),
            list[int] | None,
            functools.partial(torch.add, 1),
        ],
    ]
    payloads = [*map(gp.dumps, objects), gp.dumps(fx.symbolic_trace(nn.Linear(2, 2)), gp.Options(tensors="external"))]
    # The frozen payloads add the rarer tags.
    frozen = [path.read_bytes() for path in sorted(FOLDER.glob("*.gpk")) if path.stem in _FROZEN]
    frozen += [(compiler_cases.FOLDER / f"{name}.gpk").read_bytes() for name in ("values", "graph")]
    frozen.append((compiled_cases.FOLDER / "linear.gpk").read_bytes())
    payloads = [*frozen, *payloads]
    return [(payload, documents_of(payload)) for payload in payloads]


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def mutated(below):
    """`below(n)` chooses a number from 0 to n - 1."""

    def pick(options):
        return options[below(len(options))]

    payload, frames = pick(seeds())
    frames = copy.deepcopy(frames)
    for _ in range(1 + below(3)):
        places = [place for frame in frames.values() for place in _places(frame)]
        holder, key = pick(places)
        old, move = holder[key], below(8)
        if move == 0:
            del holder[key]
        elif move == 1:
            holder[key] = copy.deepcopy(pick(_OTHERS))
        elif move == 2 and isinstance(holder, list):
            holder.insert(key, copy.deepcopy(old))
        elif type(old) is int and move < 6:
            holder[key] = pick(_NUMBERS) if move == 3 or abs(old) > 2**62 else old + below(9) - 4
        elif type(old) is bytes and old:
            position = below(len(old))
            holder[key] = old[:position] + bytes([below(256)]) + old[position + 1 :]
        else:  # something of the same type from elsewhere, so that the change gets past the first checks
            others = places if below(2) else list(_places(pick(seeds())[1]))
            holder[key] = copy.deepcopy(pick([old, *(h[k] for h, k in others if type(h[k]) is type(old))]))
    return sealed(payload, frames)


def _is_from_trusted_code(error):
    """It may make what it likes of changed values. A call with the wrong arguments fails in the caller's frame."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].f_code.co_name == "_decode_reduced" or any(f.f_globals["__name__"] in _TRUSTED for f in frames)


def loads_or_refuses(payload, *, fake=False, meta=True):
    """True if it loaded, False if it was refused. Anything else escapes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            gp.inspect(payload)
            gp.loads(payload, fake=fake, meta=meta, trusted=_TRUSTED, limits=_LIMITS)
        except (
            gp.PayloadError,
            gp.UntrustedError,
            gp.MissingNameError,
            gp.StateDictError,
            gp.DeviceError,
            gp.ProcessGroupError,
        ):
            return False
        except Exception as error:
            if not _is_from_trusted_code(error):
                raise
            return False
    return True

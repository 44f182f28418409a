"""The size of each dtype, by the name that the format gives it."""

_BY_SIZE = {
    1: (
        "bool int8 uint8 qint8 quint8 quint2x4 quint4x2 bits8 bits1x8 bits2x4 bits4x2 float4_e2m1fn_x2 "
        "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e5m3fnu float8_e8m0fnu "
        "int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7"
    ),
    2: "int16 uint16 bits16 float16 bfloat16",
    4: "int32 uint32 qint32 float32 complex32 bcomplex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}

ITEM_SIZES = {name: size for size, names in _BY_SIZE.items() for name in names.split()}
QUANTIZED_DTYPES = frozenset(name for name in ITEM_SIZES if name.startswith("q"))

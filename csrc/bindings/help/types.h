// The Python types that several signatures share. They are macros so that they join the string
// literals around them. Each is spelt out in public names, since help() prints it as it is.
//
// The other headers in this folder hold the docstrings of the source file with the same name.
// After changing a signature or a docstring, run `make stubs`.
#pragma once

#define FR_KERNEL "ferrule.Kernel | ferrule.NativeKernel | ferrule.ir.Program | ferrule.Pipeline"
#define FR_MEMORY "ferrule.Tensor | ferrule.Buffer"
#define FR_NUMBER "float | numpy.generic"
#define FR_BYTES "bytes | bytearray | memoryview | numpy.typing.NDArray[typing.Any]"
// A type checker infers list[object] for a list that mixes tensors and numbers.
#define FR_ARGUMENTS "collections.abc.Sequence[object]"

#define FR_INT_OR_PARAM "typing.SupportsIndex | ferrule.Param"
#define FR_INTS "collections.abc.Sequence[typing.SupportsIndex]"
#define FR_GRID FR_INT_OR_PARAM " | collections.abc.Sequence[" FR_INT_OR_PARAM "]"
#define FR_GROUP "typing.SupportsIndex | " FR_INTS

#define FR_CALLBACK "collections.abc.Callable[[BaseException | None], object]"

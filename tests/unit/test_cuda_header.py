"""csrc/cuda/driver.h against NVIDIA's cuda.h, of our oldest driver and of the newest."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
OURS = (CSRC / "cuda/driver.h").read_text()
FUNCTIONS = re.findall(r'^ +X\((\w+), "(\w*)"', OURS, re.MULTILINE)

TYPES = {
    "Status": "CUresult",
    "OpaqueContext": "CUctx_st",
    "OpaqueStream": "CUstream_st",
    "OpaqueEvent": "CUevent_st",
    "OpaqueModule": "CUmod_st",
    "OpaqueFunction": "CUfunc_st",
    "OpaqueGraph": "CUgraph_st",
    "OpaqueGraphExec": "CUgraphExec_st",
    "OpaqueNode": "CUgraphNode_st",
    "OpaqueUserObject": "CUuserObject_st",
    "DeviceAttribute": "CUdevice_attribute",
    "FunctionAttribute": "CUfunction_attribute",
    "CaptureMode": "CUstreamCaptureMode",
    "CaptureStatus": "CUstreamCaptureStatus",
    "NodeParams": "CUDA_KERNEL_NODE_PARAMS",
    "LaunchAttribute": "CUlaunchAttribute",
    "LaunchConfig": "CUlaunchConfig",
    "EdgeData": "CUgraphEdgeData",
    "MemoryType": "CUmemorytype",
    "Copy2D": "CUDA_MEMCPY2D",
    "TensorMap": "CUtensorMap",
    "MapElement": "CUtensorMapDataType",
    "MapInterleave": "CUtensorMapInterleave",
    "MapSwizzle": "CUtensorMapSwizzle",
    "MapPromotion": "CUtensorMapL2promotion",
    "MapFill": "CUtensorMapFloatOOBfill",
}
GEOMETRY = {
    **{f"geometry.groups[{i}]": f"gridDim{axis}" for i, axis in enumerate("XYZ")},
    **{f"geometry.group[{i}]": f"blockDim{axis}" for i, axis in enumerate("XYZ")},
    "geometry.shared_bytes": "sharedMemBytes",
}
COPY_SIDE = {"x": "XInBytes", "type": "MemoryType"} | {
    name: name.title() for name in ("y", "host", "device", "array", "pitch")
}
FIELDS = {
    "NodeParams": GEOMETRY
    | {"function": "func", "arguments": "kernelParams"}
    | {"unused[0]": "extra", "unused[1]": "kern", "unused[2]": "ctx"},
    "LaunchAttribute": {"id": "id", "value[0]": "value.programmaticStreamSerializationAllowed"},
    "LaunchConfig": GEOMETRY
    | {"stream": "hStream", "attributes": "attrs", "attribute_count": "numAttrs"},
    "EdgeData": {name: name for name in ("from_port", "to_port", "type", "reserved")},
    "Copy2D": {"width": "WidthInBytes", "height": "Height"}
    | {f"from.{ours}": f"src{theirs}" for ours, theirs in COPY_SIDE.items()}
    | {f"to.{ours}": f"dst{theirs}" for ours, theirs in COPY_SIDE.items()},
}
CONSTANTS = {
    "Status::Success": "CUDA_SUCCESS",
    "Status::InvalidValue": "CUDA_ERROR_INVALID_VALUE",
    "Status::OutOfMemory": "CUDA_ERROR_OUT_OF_MEMORY",
    "Status::InvalidHandle": "CUDA_ERROR_INVALID_HANDLE",
    "Status::NotReady": "CUDA_ERROR_NOT_READY",
    "Status::NotPermitted": "CUDA_ERROR_NOT_PERMITTED",
    "Status::NotSupported": "CUDA_ERROR_NOT_SUPPORTED",
    "Status::CaptureUnsupported": "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
    "Status::CaptureImplicit": "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
    "Status::CaptureWrongThread": "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD",
    "kMultiprocessors": "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
    "kMajor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
    "kMinor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    "kMaxSharedOptIn": "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "kCanWriteValue64": "CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS",
    "kMaxThreads": "CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK",
    "kStaticShared": "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES",
    "kClusterWidth": "CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH",
    "kMaxDynamicShared": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
    "kMapOf16Bits": "CU_TENSOR_MAP_DATA_TYPE_UINT16",
    "kNotInterleaved": "CU_TENSOR_MAP_INTERLEAVE_NONE",
    "kSwizzle128": "CU_TENSOR_MAP_SWIZZLE_128B",
    "kPromote256": "CU_TENSOR_MAP_L2_PROMOTION_L2_256B",
    "kFillWithZeros": "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE",
    "kRelaxedCapture": "CU_STREAM_CAPTURE_MODE_RELAXED",
    "kNotCapturing": "CU_STREAM_CAPTURE_STATUS_NONE",
    "kNonBlocking": "CU_STREAM_NON_BLOCKING",
    "kBlockingSync": "CU_EVENT_BLOCKING_SYNC",
    "kNoTiming": "CU_EVENT_DISABLE_TIMING",
    "kPortableAndMapped": "CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP",
    "kNoDestructorSync": "CU_USER_OBJECT_NO_DESTRUCTOR_SYNC",
    "kHostMemory": "CU_MEMORYTYPE_HOST",
    "kDeviceMemory": "CU_MEMORYTYPE_DEVICE",
    "kLegacyStream": "CU_STREAM_LEGACY",
    "kProgrammaticLaunch.id": "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
    "kProgrammaticEdge.from_port": "CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC",
    "kProgrammaticEdge.type": "CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC",
}

# With this macro, cuda.h declares every version of a function under the name of its own symbol.
OPENING = """
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#include <cstdio>
#include "cuda/driver.h"
using namespace ferrule::cuda;

// A type as the ABI sees it, with our names for NVIDIA's types replaced by NVIDIA's.
template <class T> struct Abi { using type = T; };
template <class T> using AbiOf = typename Abi<std::remove_cv_t<T>>::type;
template <size_t bytes, bool is_signed> struct Integer;
template <std::integral T> struct Abi<T> { using type = Integer<sizeof(T), std::is_signed_v<T>>*; };
template <class T> struct Abi<T*> { using type = AbiOf<T>*; };
template <class R, class... A> struct Abi<R(A...)> { using type = AbiOf<R>(AbiOf<A>...); };
#define EXPECT(...) if (!(__VA_ARGS__)) std::puts(#__VA_ARGS__);
"""


def header(major):
    part = {12: "cuda_runtime", 13: "cu13"}[major]
    for entry in sys.path:
        if (path := Path(entry, "nvidia", part, "include/cuda.h")).exists():
            return path
    pytest.skip(f"NVIDIA's runtime wheel for CUDA {major}, of the dev extra, is not installed")


def comparisons():
    for name, suffix in FUNCTIONS:
        yield f"std::is_same_v<AbiOf<decltype(cu.{name})>, AbiOf<decltype(&cu{name}{suffix})>>"
    for ours, theirs in TYPES.items():
        if not ours.startswith("Opaque"):
            yield f"sizeof({ours}) == sizeof({theirs})"
            # CUDA 13 raised a tensor map's alignment, and we have the higher one.
            yield f"alignof({ours}) {'>=' if ours == 'TensorMap' else '=='} alignof({theirs})"
        for field, their_field in FIELDS.get(ours, {}).items():
            yield f"offsetof({ours}, {field}) == offsetof({theirs}, {their_field})"
            yield f"sizeof({ours}{{}}.{field}) == sizeof({theirs}{{}}.{their_field})"
    for ours, theirs in CONSTANTS.items():
        yield f"uintptr_t({ours}) == uintptr_t({theirs})"


@pytest.mark.parametrize("major", [12, 13])
def test_signatures_layouts_and_constants(major, tmp_path):
    program = [
        OPENING,
        *(f"template <> struct Abi<{a}> {{ using type = {b}; }};" for a, b in TYPES.items()),
        "int main() {",
        *(f"EXPECT({comparison})" for comparison in comparisons()),
        "}",
    ]
    (tmp_path / "compare.cpp").write_text("\n".join(program))
    command = ["c++", "-std=c++20", f"-I{CSRC}", f"-I{header(major).parent}", "compare.cpp"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True).splitlines() == []


def test_nothing_in_our_header_is_left_unchecked():
    assert len(FUNCTIONS) == len(re.findall(r"\bX\(", OURS))
    statuses = re.findall(r"(\w+) = \d", re.search(r"enum class Status.*?}", OURS, re.DOTALL)[0])
    named = {*re.findall(r"\bk[A-Z]\w+", OURS), *(f"Status::{name}" for name in statuses)}
    assert named == {name.partition(".")[0] for name in CONSTANTS} | {"kOldestDriver"}


def test_we_take_the_current_symbols_of_the_oldest_driver():
    """Two versions of a function may differ only in behaviour, which no signature shows."""
    text = header(12).read_text()
    version = re.search(r"#define CUDA_VERSION (\d+)", text)[1]
    if f"kOldestDriver = {version};" not in OURS:
        pytest.skip(f"this cuda.h is of {version}, and the dev extra has the oldest driver's")
    current = dict(re.findall(r"^#define cu(\w+) +(?:\w+\()?cu\1(_v\d)", text, re.MULTILINE))
    assert current["MemAlloc"] == "_v2"
    assert [name for name, suffix in FUNCTIONS if suffix < current.get(name, "")] == []

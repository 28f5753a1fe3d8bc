"""Compiles CUDA source with NVRTC, which comes with torch, keeps the result on disk, and launches it."""

import ctypes
import hashlib
import logging
import os
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from platformdirs import user_cache_path
from torch import Tensor

log = logging.getLogger(__name__)

TensorMap = ctypes.c_ubyte * 128


def compile_source(source: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The binary and the compiler's log. This needs no GPU."""
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    report = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
    nvrtc.nvrtcGetProgramLog(program, report)
    if int(status):
        raise RuntimeError(f"The kernels did not compile:\n{report.decode()}")
    binary = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, binary))
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(binary), report.decode()


def cached_binary(source: str, options: Sequence[str]) -> bytes:
    digest = hashlib.sha256(repr((source, options, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()
    path = user_cache_path("inkmill") / "kernels" / f"{digest[:32]}.cubin"
    if path.is_file():
        return path.read_bytes()
    binary, _ = compile_source(source, options)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.urandom(8).hex()}")  # other workers may share the folder
        partial.write_bytes(binary)
        partial.replace(path)
    except OSError as error:
        log.warning("The compiled kernels cannot be kept for the next start: %s", error)
    return binary


class Module:
    """A binary, loaded on the current device."""

    def __init__(self, binary: bytes) -> None:
        torch.cuda.synchronize()  # makes torch's context this thread's
        self._module = _checked(driver.cuModuleLoadData(binary))
        self._functions: dict[str, Any] = {}
        self._device = torch.cuda.current_device()  # It is slow to look up at each launch.

    def launch(
        self, name: str, blocks: int, threads: int, shared_bytes: int, *arguments: Any, overlap: bool = False
    ) -> None:
        """On torch's current stream. `arguments` are ctypes objects.

        With `overlap` it may start before the kernel ahead of it has ended, and must wait for it.
        """
        if name not in self._functions:
            function = self._functions[name] = _checked(
                driver.cuModuleGetFunction(self._module, name.encode())
            )
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        shape = (blocks, 1, 1, threads, 1, 1, shared_bytes)
        stream = torch.cuda.current_stream(self._device).cuda_stream
        if overlap:
            config = _overlapping(blocks, threads, shared_bytes, stream)
            _checked(driver.cuLaunchKernelEx(config, self._functions[name], ctypes.addressof(pointers), 0))
            return
        _checked(driver.cuLaunchKernel(self._functions[name], *shape, stream, ctypes.addressof(pointers), 0))


@lru_cache(maxsize=1024)
def _overlapping(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    early = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX = blocks
    config.blockDimX = threads
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = shared_bytes
    config.hStream = driver.CUstream(stream)
    config.attrs = [early]
    config.numAttrs = 1
    return config


def tensor_map(tensor: Tensor) -> Any:
    """How the copy engine cuts a contiguous matrix, or a stack of them, into 128 rows of 128 bytes."""
    layers, rows, columns = (1, *tensor.shape)[-3:]
    return _tensor_map(tensor.data_ptr(), layers, rows, columns, tensor.element_size())


@lru_cache(maxsize=4096)
def _tensor_map(address: int, layers: int, rows: int, columns: int, value_bytes: int) -> Any:
    # Through ctypes, because the map must be aligned to 64 bytes, and the bindings' own is not.
    room = (ctypes.c_ubyte * 192)()
    encoded = TensorMap.from_buffer(room, -ctypes.addressof(room) % 64)
    kinds = driver.CUtensorMapDataType
    status = _library().cuTensorMapEncodeTiled(
        encoded,
        int(
            kinds.CU_TENSOR_MAP_DATA_TYPE_UINT8
            if value_bytes == 1
            else kinds.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
        ),
        3,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * 3)(columns, rows, layers),
        (ctypes.c_uint64 * 2)(columns * value_bytes, rows * columns * value_bytes),
        (ctypes.c_uint32 * 3)(128 // value_bytes, 128, 1),
        (ctypes.c_uint32 * 3)(1, 1, 1),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    _checked((status,))
    return encoded


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise RuntimeError(f"CUDA error: {status!r}")
    return values[0] if values else None

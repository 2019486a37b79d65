"""NVTX's memory calls, by which `compute-sanitizer` learns of the blocks inside a segment.

NVTX has no library of its own. The tool names one in a variable, and that fills in tables of
functions which its client owns. So this needs neither headers nor a toolkit.
"""

import ctypes
import functools
import os
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from typing import Any

from cupy_pools._base.output import warn

_VERSION = 3
_MEMORY_MODULE, _MEMORY_LAYOUT, _MEMORY_SLOTS = 1, 0x0102, 63
_REGISTER_HEAP, _REGISTER_REGIONS, _UNREGISTER_REGIONS = 0, 3, 5
_CALLBACKS_TABLE, _VERSION_TABLE = 1, 3
_SLOTS_BY_MODULE = {1: 16, 2: 9, 3: 15, 4: 7, 5: 16, 6: 7}
_DOMAIN_MODULE, _CREATE_DOMAIN, _INITIALIZE = 5, 12, 15
_SUBALLOCATOR = _VIRTUAL_ADDRESS = _BY_POINTER = 1

_GetExportTable = CFUNCTYPE(c_void_p, c_uint32)
_GetFunctionTable = CFUNCTYPE(c_int, c_int, POINTER(c_void_p), POINTER(c_uint32))
_SetVersion = CFUNCTYPE(None, c_uint32)


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


# These have the names of NVTX's headers.
_HEAD = {"extCompatID": c_uint16, "structSize": c_uint16}
VirtualRange = _struct("nvtxMemVirtualRangeDesc_t", size=c_size_t, ptr=c_void_p)
HeapDescription = _struct(
    "nvtxMemHeapDesc_t",
    **_HEAD,
    reserved0=c_uint32,
    usage=c_uint32,
    type=c_uint32,
    typeSpecificDescSize=c_size_t,
    typeSpecificDesc=POINTER(VirtualRange),
    category=c_uint32,
    messageType=c_uint32,
    message=c_void_p,
)
RegisterBatch = _struct(
    "nvtxMemRegionsRegisterBatch_t",
    **_HEAD,
    regionType=c_uint32,
    heap=c_void_p,
    regionCount=c_size_t,
    regionDescElementSize=c_size_t,
    regionDescElements=POINTER(VirtualRange),
    regionHandleElementsOut=c_void_p,
)
UnregisterBatch = _struct(
    "nvtxMemRegionsUnregisterBatch_t",
    **_HEAD,
    refType=c_uint32,
    refCount=c_size_t,
    refElementSize=c_size_t,
    refElements=POINTER(c_void_p),
)
ModuleSegment = _struct(
    "nvtxExtModuleSegment_t",
    segmentId=c_size_t,
    slotCount=c_size_t,
    functionSlots=POINTER(c_void_p),
)
ModuleInfo = _struct(
    "nvtxExtModuleInfo_t",
    nvtxVer=c_uint16,
    structSize=c_uint16,
    moduleId=c_uint16,
    compatId=c_uint16,
    segmentsCount=c_size_t,
    segments=POINTER(ModuleSegment),
    getExportFunction=c_void_p,
    extInfo=c_void_p,
)
Callbacks = _struct(
    "NvtxExportTableCallbacks", struct_size=c_size_t, GetModuleFunctionTable=_GetFunctionTable
)
VersionInfo = _struct(
    "NvtxExportTableVersionInfo",
    struct_size=c_size_t,
    version=c_uint32,
    reserved0=c_uint32,
    SetInjectionNvtxVersion=_SetVersion,
)


def is_under_sanitizer() -> bool:
    """Profilers name a library too, but check nothing."""
    return "NV_SANITIZER_INJECTION_PORT_BASE" in os.environ


@functools.cache
def sanitizer() -> "MemoryCalls | None":
    """Return None unless `compute-sanitizer` takes these calls. CUDA must have started."""
    path = os.environ.get("NVTX_INJECTION64_PATH")
    if not (path and is_under_sanitizer()):
        return None
    try:
        return MemoryCalls(ctypes.CDLL(path))
    except (OSError, AttributeError) as error:
        warn(f"compute-sanitizer cannot be told of blocks, so only guards check them: {error}")
        return None


class _Client:
    """The tables that a tool fills in."""

    def __init__(self) -> None:
        self.slots = {key: (c_void_p * count)() for key, count in _SLOTS_BY_MODULE.items()}
        self._tables = {key: _addresses_of(slots) for key, slots in self.slots.items()}
        self._exports = {
            _CALLBACKS_TABLE: Callbacks(
                ctypes.sizeof(Callbacks), _GetFunctionTable(self._function_table)
            ),
            _VERSION_TABLE: VersionInfo(
                ctypes.sizeof(VersionInfo), _VERSION, 0, _SetVersion(lambda version: None)
            ),
        }
        self.export_table = _GetExportTable(self._export_table)
        self.memory_slots = (c_void_p * _MEMORY_SLOTS)()
        segment = ctypes.pointer(ModuleSegment(1, _MEMORY_SLOTS, self.memory_slots))
        self.memory_module = ModuleInfo(
            _VERSION, ctypes.sizeof(ModuleInfo), _MEMORY_MODULE, _MEMORY_LAYOUT, 1, segment
        )

    def _export_table(self, key: int) -> int | None:
        return ctypes.addressof(self._exports[key]) if key in self._exports else None

    def _function_table(self, module: int, table: Any, size: Any) -> bool:
        if module in self._tables:
            if table:
                table[0] = ctypes.addressof(self._tables[module])
            if size:
                size[0] = _SLOTS_BY_MODULE[module]
        return module in self._tables


def _addresses_of(slots: Any) -> Any:
    """No function has the number 0, and a null ends the table."""
    first, step = ctypes.addressof(slots), ctypes.sizeof(c_void_p)
    addresses = [first + index * step for index in range(1, len(slots))]
    return (c_void_p * (len(slots) + 1))(None, *addresses, None)


def _function(address: int | None, result: Any, *arguments: Any) -> Any:
    if not address:
        raise OSError("the tool lacks a function of NVTX")
    return CFUNCTYPE(result, *arguments)(address)


def _described(kind: Any, *fields: object) -> Any:
    return ctypes.byref(kind(_MEMORY_LAYOUT, ctypes.sizeof(kind), *fields))


class MemoryCalls:
    """Freeing a segment makes the tool forget it, with its regions."""

    def __init__(self, tool: ctypes.CDLL) -> None:
        client = _Client()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))  # the tool may look until the end
        if not tool.InitializeInjectionNvtx2(client.export_table):
            raise OSError("the tool refuses NVTX")
        core = client.slots[_DOMAIN_MODULE]
        if core[_INITIALIZE]:
            _function(core[_INITIALIZE], None, c_void_p)(None)
        if not tool.InitializeInjectionNvtxExtension(ctypes.byref(client.memory_module)):
            raise OSError("the tool refuses NVTX's memory calls")
        slots = client.memory_slots
        self._add_heap = _function(slots[_REGISTER_HEAP], c_void_p, c_void_p, c_void_p)
        self._add = _function(slots[_REGISTER_REGIONS], None, c_void_p, c_void_p)
        self._remove = _function(slots[_UNREGISTER_REGIONS], None, c_void_p, c_void_p)
        self._domain = None  # the default one, for a tool that has no others, as in CUDA 13.0
        if core[_CREATE_DOMAIN]:
            self._domain = _function(core[_CREATE_DOMAIN], c_void_p, c_char_p)(b"cupy_pools")

    def add_heap(self, address: int, size: int) -> int | None:
        """Forbid a whole segment, and return its handle."""
        extent = ctypes.sizeof(VirtualRange), ctypes.pointer(VirtualRange(size, address))
        description = _described(HeapDescription, 0, _SUBALLOCATOR, _VIRTUAL_ADDRESS, *extent)
        handle: int | None = self._add_heap(self._domain, description)
        return handle

    def add_region(self, heap: int | None, address: int, size: int) -> None:
        extent = ctypes.sizeof(VirtualRange), ctypes.pointer(VirtualRange(size, address))
        self._add(self._domain, _described(RegisterBatch, _VIRTUAL_ADDRESS, heap, 1, *extent))

    def remove_region(self, address: int) -> None:
        reference = ctypes.sizeof(c_void_p), ctypes.pointer(c_void_p(address))
        self._remove(self._domain, _described(UnregisterBatch, _BY_POINTER, 1, *reference))

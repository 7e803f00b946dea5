"""The other process in `assumptions.py`. It has no torch, and prints what it has read, or the driver's error code."""

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

driver = ctypes.CDLL("libcuda.so.1")


class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


def check(code):
    if code:
        print(code)
        sys.exit()


def four_numbers(address):
    values = (ctypes.c_int32 * 4)()
    check(driver.cuMemcpyDtoH_v2(values, c_uint64(address), c_size_t(16)))
    return list(values)


def free():
    unused, total = c_size_t(), c_size_t()
    check(driver.cuMemGetInfo_v2(byref(unused), byref(total)))
    return unused.value


def block(handle, offset):
    start = c_uint64()
    check(driver.cuIpcOpenMemHandle_v2(byref(start), Handle.from_buffer_copy(bytes.fromhex(handle)), 1))
    values = four_numbers(start.value + int(offset))
    check(driver.cuIpcCloseMemHandle(start))
    return values


def page(descriptor, offset):
    handle, start, size = c_uint64(), c_uint64(), c_size_t(2 << 20)
    check(driver.cuMemImportFromShareableHandle(byref(handle), c_void_p(int(descriptor)), 1))
    check(driver.cuMemAddressReserve(byref(start), size, c_size_t(0), c_uint64(0), c_uint64(0)))
    check(driver.cuMemMap(start, size, c_size_t(0), handle, c_uint64(0)))
    check(driver.cuMemSetAccess(start, size, (c_int * 3)(1, device, 3), c_size_t(1)))  # To read and write.
    values = four_numbers(start.value + int(offset))
    check(driver.cuMemUnmap(start, size))
    check(driver.cuMemRelease(handle))
    check(driver.cuMemAddressFree(start, size))
    return values


context, device = c_void_p(), 0
check(driver.cuInit(0))
check(driver.cuDevicePrimaryCtxRetain(byref(context), device))
check(driver.cuCtxSetCurrent(context))
print({"free": free, "block": block, "page": page}[sys.argv[1]](*sys.argv[2:]))

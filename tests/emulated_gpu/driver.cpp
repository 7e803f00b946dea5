// A stand-in for the CUDA driver, libcuda.so.1. Its error codes are the runtime's, but it sets no last error.
#include "cards.h"

using namespace emulated;

namespace {

enum Code {
  kInvalidValue = 1,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kNoPeerAccess = 217,
  kNotFound = 500,
  kNotPermitted = 800,
  kNotSupported = 801,
};

const std::map<int, std::pair<const char*, const char*>> kErrors = {
    {0, {"CUDA_SUCCESS", "no error"}},
    {1, {"CUDA_ERROR_INVALID_VALUE", "invalid argument"}},
    {2, {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"}},
    {3, {"CUDA_ERROR_NOT_INITIALIZED", "initialization error"}},
    {100, {"CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"}},
    {101, {"CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"}},
    {201, {"CUDA_ERROR_INVALID_CONTEXT", "invalid device context"}},
    {214, {"CUDA_ERROR_ECC_UNCORRECTABLE", "uncorrectable ECC error encountered"}},
    {217, {"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED", "peer access is not supported between these two devices"}},
    {304, {"CUDA_ERROR_OPERATING_SYSTEM", "OS call failed or operation not supported on this OS"}},
    {500, {"CUDA_ERROR_NOT_FOUND", "named symbol not found"}},
    {600, {"CUDA_ERROR_NOT_READY", "device not ready"}},
    {700, {"CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered"}},
    {702, {"CUDA_ERROR_LAUNCH_TIMEOUT", "the launch timed out and was terminated"}},
    {710, {"CUDA_ERROR_ASSERT", "device-side assert triggered"}},
    {715, {"CUDA_ERROR_ILLEGAL_INSTRUCTION", "an illegal instruction was encountered"}},
    {716, {"CUDA_ERROR_MISALIGNED_ADDRESS", "misaligned address"}},
    {719, {"CUDA_ERROR_LAUNCH_FAILED", "unspecified launch failure"}},
    {800, {"CUDA_ERROR_NOT_PERMITTED", "operation not permitted"}},
    {801, {"CUDA_ERROR_NOT_SUPPORTED", "operation not supported"}},
    {999, {"CUDA_ERROR_UNKNOWN", "unknown error"}},
};

#define TRY(call) \
  if (int code = (call)) return code

int started() { return gpu.driver_pid == getpid() ? 0 : kNotInitialized; }

int check_device(int device) {
  TRY(started());
  return exists(device) ? 0 : kInvalidDevice;
}

int in_context() {
  TRY(started());
  return bound && has_context(current) ? 0 : kInvalidContext;
}

int in_live_context() {
  TRY(in_context());
  return health(current);
}

int may_share() { return setting("EMU_GPU_IPC", 1) ? 0 : kNotSupported; }

// A context is the address of its device.
thread_local std::vector<Device*> pushed_down;
Device* current_context() { return in_context() ? nullptr : &gpu.devices[current]; }

int make_current(Device* context) {
  TRY(started());
  if (context && !has_context(context - gpu.devices.data())) return kInvalidContext;
  bound = context, current = context ? context - gpu.devices.data() : 0;
  return 0;
}

// Pages that are mapped, but that cuMemSetAccess has not opened yet.
std::map<char*, Extent>& closed = *new std::map<char*, Extent>;

// A range may run on through the neighbouring pages of an expandable segment, but not out of a block.
bool is_device_range(const char* start, size_t size) {
  LOCKED;
  const Device& device = gpu.devices[owner(start)];
  for (const char* at = start; at < start + size;) {
    const Block* block = find_block(device, at);
    if (!block || closed.count(block->first)) return false;
    at = block->first + block->second.size;
    if (device.blocks.count(block->first)) return start + size <= at;
  }
  return true;
}

int copy(void* to, const void* from, size_t size, const char* on_device, int queue) {
  TRY(in_live_context());
  if (!is_device_range(on_device, size)) return kInvalidValue;
  if (!is_halted(queue)) memcpy(to, from, size);
  return 0;
}

// Whether another process's memory is still there, and on the card of the current context.
int read_label(Extent* extent) {
  Label label = {};
  if (pread(extent->file, &label, sizeof label, extent->offset - kHostPage) < 0 || !label.size) return kNotPermitted;
  extent->size = label.size;
  return label.card == gpu.devices[current].card ? 0 : kNoPeerAccess;
}

struct IpcHandle {
  pid_t pid;
  int file;
  ino_t inode;  // After exec, or in a later process of that pid, the descriptor is another file.
  off_t offset;
  char unused[40];
};
static_assert(sizeof(IpcHandle) == 64);

struct Opened {
  char* start;
  int times;
};
auto& opened = *new std::map<std::pair<ino_t, off_t>, Opened>;

int open_descriptor(pid_t pid, int file) {
  return open(("/proc/" + std::to_string(pid) + "/fd/" + std::to_string(file)).c_str(), O_RDWR | O_CLOEXEC);
}

ino_t inode_of(int file) {
  struct stat status;
  return fstat(file, &status) ? 0 : status.st_ino;
}

// Memory without an address, from cuMemCreate. It lives while a handle or a mapping refers to it.
struct Page {
  Extent extent;
  int device;
  bool is_imported, is_exportable;
  int references = 1;
};
auto& mapped_pages = *new std::map<char*, Page*>;
const size_t kGranularity = 2 << 20;
const int kFileDescriptor = 1;

struct PageProperties {
  int type, handle_types, location_type, device;
};

void release(Page* page) {
  if (--page->references) return;
  if (page->is_imported)
    close(page->extent.file);
  else if (has_context(page->device))
    give_back(gpu.devices[page->device], page->extent);
  delete page;
}

}  // namespace

// ---- Devices and contexts ----
API int cuInit(unsigned) { return init_driver(); }
API int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}
API int cuGetErrorName(int code, const char** name) {
  *name = kErrors.count(code) ? kErrors.at(code).first : nullptr;
  return *name ? 0 : kInvalidValue;
}
API int cuGetErrorString(int code, const char** text) {
  *text = kErrors.count(code) ? kErrors.at(code).second : nullptr;
  return *text ? 0 : kInvalidValue;
}
API int cuDeviceGetCount(int* count) {
  *count = gpu.devices.size();
  return gpu.driver_pid ? 0 : kNotInitialized;
}
API int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return check_device(ordinal);
}
API int cuDeviceGetAttribute(int* value, int, int device) {
  *value = 0;
  return check_device(device);
}
API int cuDeviceGetUuid(char* bytes, int device) {
  TRY(check_device(device));
  memset(bytes, 0, 16), bytes[0] = gpu.devices[device].card;
  return 0;
}
API int cuDeviceGetUuid_v2(char* bytes, int device) { return cuDeviceGetUuid(bytes, device); }
API int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0, *active = has_context(device);
  return gpu.driver_pid ? 0 : kNotInitialized;
}
API int cuDevicePrimaryCtxRetain(Device** context, int device) {
  TRY(check_device(device));
  TRY(make_context(device));
  *context = &gpu.devices[device];
  return 0;
}
API int cuDevicePrimaryCtxRelease_v2(int device) { return check_device(device); }
API int cuDevicePrimaryCtxReset(int device) { return reset(device); }
API int cuDevicePrimaryCtxReset_v2(int device) { return reset(device); }
API int cuCtxGetCurrent(Device** context) {
  *context = current_context();
  return started();
}
API int cuCtxSetCurrent(Device* context) { return make_current(context); }
API int cuCtxPushCurrent_v2(Device* context) {
  Device* before = current_context();
  TRY(context ? make_current(context) : kInvalidValue);
  pushed_down.push_back(before);
  return 0;
}
API int cuCtxPopCurrent_v2(Device** context) {
  TRY(in_context());
  if (context) *context = current_context();
  if (pushed_down.empty()) return make_current(nullptr);
  Device* before = pushed_down.back();
  pushed_down.pop_back();
  return make_current(before);
}
API int cuCtxGetDevice(int* device) {
  *device = current;
  return in_context();
}
API int cuCtxSynchronize() {
  TRY(in_context());
  return wait_for(current);
}

// ---- Streams ----
API int cuStreamQuery(void* stream) {
  TRY(in_context());
  return query(device_of(stream));
}
API int cuStreamSynchronize(void* stream) {
  TRY(in_context());
  return wait_for(device_of(stream));
}
API int cuStreamWriteValue32_v2(void* stream, char* address, uint32_t value, unsigned) {
  LOCKED;
  TRY(in_context());
  TRY(health(device_of(stream)));
  if (!find_block(gpu.pinned, address) && !is_device_range(address, sizeof value)) return kInvalidValue;
  if (!is_halted(device_of(stream))) memcpy(address, &value, sizeof value);
  return 0;
}

// ---- Memory ----
API int cuMemGetInfo_v2(size_t* free, size_t* total) {
  LOCKED;
  TRY(in_live_context());
  *free = free_bytes(gpu.devices[current].card), *total = capacity();
  return 0;
}
API int cuMemAlloc_v2(void** pointer, size_t size) {
  TRY(in_live_context());
  return size ? allocate(pointer, size) : kInvalidValue;
}
API int cuMemFree_v2(void* pointer) {
  TRY(in_context());
  TRY(wait_for(owner(pointer)));
  return deallocate(pointer);
}
API int cuMemGetAddressRange_v2(char** start, size_t* size, const void* pointer) {
  LOCKED;
  TRY(in_live_context());
  const Block* block = find_block(gpu.devices[owner(pointer)], pointer);
  if (!block) return kNotFound;
  if (start) *start = block->first;
  if (size) *size = block->second.size;
  return 0;
}
API int cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  TRY(in_live_context());
  memset(*pointer = allocate_pinned(size), 0, size);
  return 0;
}
API int cuMemAllocHost_v2(void** pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }
API int cuMemHostGetDevicePointer_v2(void** on_device, void* on_host, unsigned) {
  LOCKED;
  TRY(in_live_context());
  *on_device = on_host;
  return find_block(gpu.pinned, on_host) ? 0 : kInvalidValue;
}
API int cuMemFreeHost(void* pointer) {
  TRY(in_live_context());
  return deallocate_pinned(pointer);
}
API int cuMemcpyDtoHAsync_v2(void* to, const char* from, size_t size, void* stream) {
  return copy(to, from, size, from, device_of(stream));
}
API int cuMemcpyHtoDAsync_v2(char* to, const void* from, size_t size, void* stream) {
  return copy(to, from, size, to, device_of(stream));
}
API int cuMemcpyDtoH_v2(void* to, const char* from, size_t size) {
  TRY(cuStreamSynchronize(nullptr));
  return cuMemcpyDtoHAsync_v2(to, from, size, nullptr);
}
API int cuMemcpyHtoD_v2(char* to, const void* from, size_t size) {
  TRY(cuStreamSynchronize(nullptr));
  return cuMemcpyHtoDAsync_v2(to, from, size, nullptr);
}

// ---- Blocks of another process ----
API int cuIpcGetMemHandle(IpcHandle* handle, const void* pointer) {
  LOCKED;
  TRY(in_live_context());
  TRY(may_share());
  const Block* block = find_block(gpu.devices[owner(pointer)].blocks, pointer);
  if (!block) return kInvalidValue;
  *handle = {getpid(), gpu.memory_file, inode_of(gpu.memory_file), block->second.offset};
  return 0;
}
API int cuIpcOpenMemHandle_v2(char** start, IpcHandle handle, unsigned) {
  LOCKED;
  TRY(in_live_context());
  TRY(may_share());
  if (handle.pid <= 0) return kInvalidValue;
  if (handle.inode == inode_of(gpu.memory_file)) return kInvalidContext;
  if (auto known = opened.find({handle.inode, handle.offset}); known != opened.end()) {
    *start = known->second.start, known->second.times++;
    return 0;
  }
  Extent extent = {open_descriptor(handle.pid, handle.file), handle.offset};
  int code = inode_of(extent.file) == handle.inode ? read_label(&extent) : kNotPermitted;
  if (!code) {
    gpu.devices[current].mappings[*start = (char*)map(extent)] = extent;
    opened[{handle.inode, handle.offset}] = {*start, 1};
  }
  close(extent.file);
  return code;
}
API int cuIpcCloseMemHandle(char* start) {
  LOCKED;
  TRY(in_live_context());
  auto known = std::ranges::find(opened, start, [](const auto& each) { return each.second.start; });
  if (known == opened.end()) return kInvalidValue;
  if (--known->second.times) return 0;
  opened.erase(known);
  if (auto mapping = gpu.devices[owner(start)].mappings.extract(start)) munmap(start, mapping.mapped().size);
  return 0;
}

// ---- Pages, of which expandable segments are made. They belong to no context, so a dead one can export them ----
API int cuMemGetAllocationGranularity(size_t* granularity, const void*, int) {
  *granularity = kGranularity;
  return started();
}
API int cuMemCreate(Page** page, size_t size, const PageProperties* properties, unsigned long long) {
  LOCKED;
  TRY(check_device(properties->device));
  TRY(health(properties->device));
  if (properties->handle_types & ~kFileDescriptor) return kNotSupported;
  if (!size || size % kGranularity) return kInvalidValue;
  Extent extent;
  TRY(take_memory(gpu.devices[properties->device], size, &extent));
  *page = new Page{extent, properties->device, false, properties->handle_types == kFileDescriptor};
  return 0;
}
API int cuMemRelease(Page* page) {
  LOCKED;
  TRY(started());
  release(page);
  return 0;
}
API int cuMemAddressReserve(void** start, size_t size, size_t, void*, unsigned long long) {
  TRY(started());
  if (!size || size % kGranularity) return kInvalidValue;
  return (*start = reserve(size)) == MAP_FAILED ? cudaErrorMemoryAllocation : 0;
}
API int cuMemAddressFree(void* start, size_t size) {
  TRY(started());
  return munmap(start, size) ? kInvalidValue : 0;
}
API int cuMemMap(char* start, size_t size, size_t offset, Page* page, unsigned long long) {
  LOCKED;
  TRY(started());
  if (offset || size != page->extent.size) return kNotSupported;  // A page is mapped whole.
  if (mapped_pages.count(start)) return kInvalidValue;
  map(page->extent, start, PROT_NONE);
  closed[start] = gpu.devices[page->device].mappings[start] = page->extent;
  mapped_pages[start] = page, page->references++;
  return 0;
}
API int cuMemSetAccess(char* start, size_t size, const int* access, size_t) {
  LOCKED;
  TRY(started());
  int device = access[1];
  if (!mapped_pages.count(start)) return kInvalidValue;
  if (mapped_pages[start]->device != device) return kInvalidDevice;
  closed.erase(closed.lower_bound(start), closed.lower_bound(start + size));
  return mprotect(start, size, PROT_READ | PROT_WRITE) ? kInvalidValue : 0;
}
API int cuMemUnmap(char* start, size_t size) {
  LOCKED;
  TRY(started());
  for (char* at = start; at < start + size;) {
    auto mapping = mapped_pages.extract(at);
    if (!mapping) return kInvalidValue;
    Page* page = mapping.mapped();
    gpu.devices[page->device].mappings.erase(at), closed.erase(at);
    reserve(page->extent.size, at);
    at += page->extent.size;
    release(page);
  }
  return 0;
}
API int cuMemRetainAllocationHandle(Page** page, const void* pointer) {
  LOCKED;
  TRY(started());
  const Block* block = find_block(gpu.devices[owner(pointer)].mappings, pointer);
  if (!block || !mapped_pages.count(block->first)) return kInvalidValue;
  (*page = mapped_pages[block->first])->references++;
  return 0;
}
// The descriptor is the memory's file, opened anew, and its position says which page is meant.
API int cuMemExportToShareableHandle(int* descriptor, Page* page, int type, unsigned long long) {
  TRY(started());
  TRY(may_share());
  if (type != kFileDescriptor || !page->is_exportable) return kInvalidValue;
  if ((*descriptor = open_descriptor(getpid(), page->extent.file)) < 0) return cudaErrorOperatingSystem;
  lseek(*descriptor, page->extent.offset, SEEK_SET);
  return 0;
}
API int cuMemImportFromShareableHandle(Page** page, long descriptor, int type) {
  LOCKED;
  TRY(in_live_context());
  TRY(may_share());
  Extent extent = {int(descriptor), lseek(descriptor, 0, SEEK_CUR)};
  if (type != kFileDescriptor || extent.offset <= 0) return kInvalidValue;
  TRY(read_label(&extent));
  if ((extent.file = fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) < 0) return cudaErrorOperatingSystem;
  *page = new Page{extent, current, true, false};
  return 0;
}

// The emulated cards and this process's contexts on them, behind both the runtime and the driver.
// Device memory is host memory. What it models: late and sticky errors, CUDA_LAUNCH_BLOCKING read once,
// a memory budget for each card, shared by all processes, and contexts that do not survive fork. See README.md.
#pragma once
#include <cuda_runtime_api.h>
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace emulated {

using Clock = std::chrono::steady_clock;

inline long setting(const char* name, long fallback) {
  const char* value = getenv(name);
  return value && *value ? atol(value) : fallback;
}

inline std::vector<std::string> entries(const char* list) {
  std::vector<std::string> found;
  std::istringstream text(list);
  for (std::string entry; getline(text, entry, ',');) found.push_back(entry);
  return found;
}

// A card is numbered by its place on the bus, as NVML does. A device is a card under CUDA's number for it.
struct Model {
  const char* name;
  int major, minor;
};
const Model kModels[] = {{"P100", 6, 0}, {"T4", 7, 5}, {"A100", 8, 0}};  // slowest first

inline std::vector<const Model*> cards() {
  const char* list = getenv("EMU_GPU_CARDS");
  std::vector<const Model*> found;
  for (const auto& name : entries(list && *list ? list : "T4")) {
    found.push_back(std::ranges::find(kModels, name, &Model::name));
    if (found.back() == std::end(kModels)) fprintf(stderr, "emulated-gpu: no model %s\n", name.c_str()), _exit(97);
  }
  return found;
}

inline std::string uuid(int card) { return "GPU-0" + std::to_string(card) + "000000-0000-0000-0000-000000000000"; }

// Device memory is cut from one sparse file for each process, so that another process can map the same bytes.
// No part of the file is used twice. The page before each extent holds its label, until the extent is freed.
struct Extent {
  int file;
  off_t offset;
  size_t size;
};
struct Label {
  size_t size;
  int card;
};
const size_t kHostPage = 4096;

struct Device {
  int card;
  bool has_context = false;
  bool behind_fault = false;  // its queue holds the fault in flight, or waits for one that does
  Clock::time_point busy_until;
  std::map<char*, Extent> blocks;    // from cudaMalloc
  std::map<char*, Extent> mappings;  // pages of an expandable segment, and other processes' blocks
  size_t used = 0;
};

inline std::vector<Device> visible_devices() {
  auto models = cards();
  std::vector<Device> all, chosen;
  for (int card = 0; card < models.size(); card++) all.push_back({card});
  const char *order = getenv("CUDA_DEVICE_ORDER"), *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!order || strcmp(order, "PCI_BUS_ID"))
    std::ranges::stable_sort(all, std::greater(), [&](const Device& each) { return models[each.card]; });
  if (!visible) return all;
  for (const auto& entry : entries(visible)) {
    auto named = std::ranges::find_if(all, [&](const Device& each) {
      return entry.starts_with("GPU-") ? uuid(each.card).starts_with(entry)
                                       : isdigit(entry[0]) && atoi(entry.c_str()) == &each - all.data();
    });
    if (named == all.end() || std::ranges::count(chosen, named->card, &Device::card)) break;
    chosen.push_back(*named);
  }
  return chosen;
}

struct State {
  std::recursive_mutex lock;
  pid_t driver_pid = 0;  // the process that initialised the driver
  bool blocking = false;
  int sticky = 0, pending = 0;  // an error already seen, and one still in flight
  long launches_left = 0;       // the pending error is seen after this many launches,
  Clock::time_point due;        // or by the first call after this time
  std::string assert_text;
  std::vector<Device> devices;  // fixed when the driver starts
  std::map<char*, Extent> pinned;
  std::map<void*, Clock::time_point> events_due;
  int memory_file = -1;
  off_t memory_end = 0;
};
inline State& gpu = *new State;
inline thread_local int last_error = 0, current = 0;
inline thread_local bool bound = false;  // The runtime makes a context current by itself. The driver does not.
#define LOCKED std::lock_guard<std::recursive_mutex> guard(gpu.lock)

inline bool exists(int device) { return size_t(device) < gpu.devices.size(); }
inline bool has_context(int device) { return exists(device) && gpu.devices[device].has_context; }
inline size_t capacity() { return size_t(setting("EMU_GPU_MB", 4096)) << 20; }
inline size_t context_cost() { return capacity() / 16; }
inline std::string ledger() { return getenv("EMU_GPU_LEDGER") ? getenv("EMU_GPU_LEDGER") : "/tmp"; }

inline std::string ledger_entry(int card) {
  return ledger() + "/" + std::to_string(getpid()) + "." + std::to_string(card);
}

inline void publish_usage(const Device& device) {
  std::string path = ledger_entry(device.card);
  unlink(path.c_str());
  if (symlink(std::to_string(device.used + device.has_context * context_cost()).c_str(), path.c_str()))
    return;  // read-only: the others just don't see us
}

inline std::map<pid_t, size_t> usage_by_process(int card) {
  std::map<pid_t, size_t> usage;
  if (DIR* dir = opendir(ledger().c_str())) {
    while (dirent* entry = readdir(dir)) {
      int pid, on;
      char bytes[32] = {};
      if (sscanf(entry->d_name, "%d.%d", &pid, &on) == 2 && on == card && pid > 0 && kill(pid, 0) == 0 &&
          readlinkat(dirfd(dir), entry->d_name, bytes, 31) > 0)
        usage[pid] = atol(bytes);
    }
    closedir(dir);
  }
  for (const auto& device : gpu.devices)
    if (device.card == card && device.has_context) usage[getpid()] = device.used + context_cost();
  return usage;
}

inline size_t free_bytes(int card) {
  size_t used = 0;
  for (auto [pid, bytes] : usage_by_process(card)) used += bytes;
  return used < capacity() ? capacity() - used : 0;
}

inline cudaError_t fail(int code) {
  if (code) last_error = code;
  return cudaError_t(code);
}

inline void load_kernels() {
  static bool loaded = false;
  if (loaded || !dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD)) return;
  loaded = true;
  if (!dlopen(getenv("EMU_GPU_KERNELS"), RTLD_NOW)) fprintf(stderr, "emulated-gpu: %s\n", dlerror()), _exit(97);
}

// The real driver opens its device files and names its threads; a sandbox that forbids either breaks it.
inline bool may_write(const std::string& path) {
  int file = open(path.c_str(), O_RDWR);
  return file >= 0 && close(file) == 0;
}

inline int init_driver() {
  LOCKED;
  if (gpu.driver_pid && gpu.driver_pid != getpid()) return cudaErrorInitializationError;
  if (!gpu.driver_pid) {
    auto devices = visible_devices();
    if (devices.empty()) return cudaErrorNoDevice;
    if (!may_write("/dev/full") || !may_write("/proc/thread-self/comm")) return cudaErrorOperatingSystem;
    gpu.blocking = setting("CUDA_LAUNCH_BLOCKING", 0) == 1;
    gpu.devices = devices, gpu.driver_pid = getpid();
  }
  load_kernels();
  return 0;
}

inline bool is_behind_fault(int device) { return gpu.pending && exists(device) && gpu.devices[device].behind_fault; }

// Nothing that is queued behind a fault runs, whether or not the host has heard of it.
inline bool is_halted(int device) {
  LOCKED;
  return gpu.sticky || is_behind_fault(device);
}

inline bool is_busy(int device) { return exists(device) && Clock::now() < gpu.devices[device].busy_until; }

inline void notice_fault(int device) {
  if (!is_behind_fault(device)) return;
  fputs(gpu.assert_text.c_str(), stderr);
  gpu.sticky = std::exchange(gpu.pending, 0);
}

inline int make_context(int number) {
  LOCKED;
  Device& device = gpu.devices[number];
  if (device.has_context) return 0;
  if (free_bytes(device.card) < context_cost()) return cudaErrorMemoryAllocation;
  device.has_context = true;
  publish_usage(device);
  return 0;
}

// Fails for good, on every device, once a fault was noticed.
inline int health(int device) {
  LOCKED;
  if (gpu.pending && Clock::now() > gpu.due && !is_busy(device)) notice_fault(device);
  return gpu.sticky;
}

// Every call of the runtime that needs a context.
inline cudaError_t enter(int device = current) {
  LOCKED;
  if (int code = init_driver()) return fail(code);
  if (int code = make_context(device)) return fail(code);
  bound |= device == current;
  return fail(health(device));
}

// A fault in flight on the device is noticed here at the latest.
inline int wait_for(int device) {
  if (is_busy(device)) std::this_thread::sleep_until(gpu.devices[device].busy_until);
  LOCKED;
  notice_fault(device);
  return gpu.sticky;
}

inline cudaError_t synchronize(int device = current) {
  wait_for(device);
  return enter(device);
}

// A host that asks has stopped queueing work, so the device soon gets as far as the fault.
inline int query(int device) {
  LOCKED;
  if (int code = health(device)) return code;
  if (is_behind_fault(device)) gpu.due = std::min(gpu.due, Clock::now() + std::chrono::milliseconds(10));
  return is_behind_fault(device) || is_busy(device) ? cudaErrorNotReady : 0;
}

inline void* map(const Extent& extent, void* address = nullptr, int access = PROT_READ | PROT_WRITE) {
  void* start = mmap(address, extent.size, access, MAP_SHARED | (address ? MAP_FIXED : 0), extent.file, extent.offset);
  if (start == MAP_FAILED) perror("emulated-gpu: mmap"), _exit(97);
  return start;
}

// Addresses with no memory behind them.
inline void* reserve(size_t size, void* address = nullptr) {
  return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
}

inline size_t whole_pages(size_t size) { return (size + kHostPage - 1) / kHostPage * kHostPage; }

inline int take_memory(Device& device, size_t size, Extent* extent) {
  if (size > free_bytes(device.card)) return cudaErrorMemoryAllocation;
  if (gpu.memory_file < 0) {
    gpu.memory_file = memfd_create("emulated-gpu", MFD_CLOEXEC);
    if (ftruncate(gpu.memory_file, off_t(1) << 50)) perror("emulated-gpu: device memory"), _exit(97);
  }
  auto* label = (Label*)map({gpu.memory_file, gpu.memory_end, kHostPage});
  *label = {size, device.card};
  munmap(label, kHostPage);
  *extent = {gpu.memory_file, off_t(gpu.memory_end + kHostPage), size};
  gpu.memory_end = extent->offset + whole_pages(size);
  device.used += size;
  publish_usage(device);
  return 0;
}

inline void give_back(Device& device, const Extent& extent) {
  fallocate(extent.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, extent.offset - kHostPage,
            kHostPage + whole_pages(extent.size));
  device.used -= extent.size;
  publish_usage(device);
}

// A reset frees even a dead context's memory. torch keeps its stale pointers, so its later calls still fail.
inline int reset(int number) {
  LOCKED;
  if (!exists(number)) return 0;
  notice_fault(number);
  Device& device = gpu.devices[number];
  for (auto [start, extent] : device.blocks) reserve(extent.size, start), give_back(device, extent);
  for (auto [start, extent] : device.mappings) reserve(extent.size, start);
  device.blocks.clear(), device.mappings.clear(), device.used = 0, device.has_context = false;
  publish_usage(device);
  return 0;
}

using Block = std::pair<char* const, Extent>;
inline const Block* find_block(const std::map<char*, Extent>& blocks, const void* pointer) {
  auto block = blocks.upper_bound((char*)pointer);
  if (block == blocks.begin()) return nullptr;
  --block;
  return pointer < block->first + block->second.size ? &*block : nullptr;
}

inline const Block* find_block(const Device& device, const void* pointer) {
  const Block* block = find_block(device.blocks, pointer);
  return block ? block : find_block(device.mappings, pointer);
}

inline int owner(const void* pointer) {
  LOCKED;
  for (int device = 0; exists(device); device++)
    if (find_block(gpu.devices[device], pointer)) return device;
  return current;
}

inline int allocate(void** pointer, size_t size) {
  LOCKED;
  *pointer = nullptr;
  if (!size) return 0;
  Extent extent;
  if (int code = take_memory(gpu.devices[current], size, &extent)) return code;
  gpu.devices[current].blocks[(char*)(*pointer = map(extent))] = extent;
  return 0;
}

inline int deallocate(void* pointer) {
  LOCKED;
  Device& device = gpu.devices[owner(pointer)];
  auto block = device.blocks.extract((char*)pointer);
  if (!block) return cudaErrorInvalidValue;
  munmap(pointer, block.mapped().size);
  give_back(device, block.mapped());
  return 0;
}

inline void* allocate_pinned(size_t size) {
  LOCKED;
  auto* start = (char*)aligned_alloc(256, size / 256 * 256 + 256);
  gpu.pinned[start] = {-1, 0, size};
  return start;
}

inline int deallocate_pinned(void* pointer) {
  LOCKED;
  if (pointer && !gpu.pinned.erase((char*)pointer)) return cudaErrorInvalidValue;
  free(pointer);
  return 0;
}

// The low bits of a stream's or an event's handle are its device. The default streams are the current device's.
inline void* handle() {
  static long next = 0x1000;
  return (void*)(__atomic_add_fetch(&next, 16, __ATOMIC_RELAXED) + current);
}
inline int device_of(const void* handle) { return long(handle) > 0x1000 ? long(handle) % 16 : current; }

}  // namespace emulated

#define API extern "C" __attribute__((visibility("default")))

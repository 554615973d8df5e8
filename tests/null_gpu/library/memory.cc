// Device memory is address space alone. It drops what is copied in, and reads as zeros. The host may not touch it.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "null_gpu.h"

using namespace null_gpu;

namespace {

struct Block {
  size_t bytes;
  int place;
};

std::mutex guard;
auto& blocks = *new std::map<const char*, Block>;

size_t bytes_at(int place) {
  std::lock_guard lock(guard);
  size_t total = 0;
  for (const auto& [start, block] : blocks) total += block.place == place ? block.bytes : 0;
  return total;
}

cudaError_t allocate(void** address, size_t bytes, int place) {
  if (place != kPinned && bytes_at(place) + bytes > device_bytes()) return cudaErrorMemoryAllocation;
  int access = place == kPinned ? PROT_READ | PROT_WRITE : PROT_NONE;
  bytes = std::max<size_t>(bytes, 1);
  *address = mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  std::lock_guard lock(guard);
  blocks[static_cast<char*>(*address)] = {bytes, place};
  return cudaSuccess;
}

cudaError_t release(const char* call, void* address) {
  if (!address) return cudaSuccess;
  synchronise(call);
  std::lock_guard lock(guard);
  auto block = blocks.extract(static_cast<char*>(address));
  if (!block) return cudaErrorInvalidValue;
  munmap(address, block.mapped().bytes);
  return cudaSuccess;
}

cudaError_t copy(const char* call, void* target, const void* source, size_t bytes, bool blocking) {
  if (!bytes) return cudaSuccess;
  int to = place_of(target, bytes), from = place_of(source, bytes);
  launch(call);
  // Only a copy between pinned memory and devices is sure to be asynchronous.
  if (blocking || to == kPageable || from == kPageable) synchronise(call);
  if (to < 0 && from < 0) memmove(target, source, bytes);
  if (to < 0 && from >= 0) memset(target, 0, bytes);
  return cudaSuccess;
}

}  // namespace

int null_gpu::place_of(const void* address, size_t bytes) {
  auto first = static_cast<const char*>(address);
  std::lock_guard lock(guard);
  auto next = blocks.upper_bound(first);
  if (next == blocks.begin()) return kPageable;
  const auto& [start, block] = *--next;
  return first + bytes <= start + block.bytes ? block.place : kPageable;
}

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
  touch(__func__);
  return allocate(address, bytes, current_device());
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  touch(__func__);
  return allocate(address, bytes, kPinned);
}

cudaError_t cudaFree(void* address) { return release(__func__, address); }
cudaError_t cudaFreeHost(void* address) { return release(__func__, address); }

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind) {
  return copy(__func__, target, source, bytes, true);
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return copy(__func__, target, source, bytes, false);
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) {
  launch(__func__);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  touch(__func__);
  *available = device_bytes() - bytes_at(current_device());
  *total = device_bytes();
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  int place = place_of(address);
  *attributes = {};
  if (place != kPageable) attributes->type = place == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes->device = std::max(place, 0);
  attributes->devicePointer = const_cast<void*>(address);
  return cudaSuccess;
}

// Triton asks for each tensor's address on the device.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (place_of(reinterpret_cast<void*>(address)) == kPageable) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(value) = address;
  return CUDA_SUCCESS;
}
}

// What the parts of the null GPU share.
#pragma once

#include <cstddef>

namespace null_gpu {

constexpr int kDevices = 8;
constexpr int kCudaVersion = 13000;

// log.cc

// Adds an event to the log. `fields` formats its members as JSON, without the braces.
void record(const char* kind, const char* fields, ...) __attribute__((format(printf, 2, 3)));
// Notes a call that holds the calling thread until the device has caught up.
void synchronise(const char* call);

// devices.cc

int current_device();
// 80 GB, or what NULL_GPU_BYTES says.
size_t device_bytes();
// Notes a call that needs a context on the device, which costs a real one hundreds of megabytes.
void touch(const char* call, int device = current_device());

// kernels.cc

// Counts a kernel or a copy.
void launch(const char* call);

// memory.cc

// Where an address lies, if not on a device.
constexpr int kPinned = -1, kPageable = -2;
// The device that holds all of this range, or one of the above.
int place_of(const void* address, size_t bytes = 1);

}  // namespace null_gpu

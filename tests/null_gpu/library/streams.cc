// Streams and events. All work is done as soon as it is queued, so they are only names.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>

#include "null_gpu.h"

using namespace null_gpu;

namespace {

// Handles are even and far from zero: torch keeps a flag in the lowest bit, and small numbers are default streams.
std::atomic<uintptr_t> next_handle{0x1000};

template <typename Handle>
cudaError_t create(const char* call, Handle* handle) {
  touch(call);
  *handle = reinterpret_cast<Handle>(next_handle += 16);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(__func__, stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(__func__, stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return create(__func__, stream); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(__func__, event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(__func__, event); }

cudaError_t cudaDeviceSynchronize() { synchronise(__func__); return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { synchronise(__func__); return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { synchronise(__func__); return cudaSuccess; }
CUresult cuCtxSynchronize() { synchronise(__func__); return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream) { synchronise(__func__); return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent) { synchronise(__func__); return CUDA_SUCCESS; }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
}

// What callers look up by name or by number.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

namespace {

const char* const kMessage = "an error of the null GPU";

int succeed() { return 0; }

}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* own = dlsym(RTLD_DEFAULT, name);
  *function = own ? own : reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuGetErrorString(CUresult, const char** text) { *text = kMessage; return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** text) { *text = kMessage; return CUDA_SUCCESS; }
const char* cudaGetErrorString(cudaError_t) { return kMessage; }
const char* cudaGetErrorName(cudaError_t) { return kMessage; }
const char* ncclGetErrorString(int) { return kMessage; }
const char* ncclGetLastError(void*) { return kMessage; }
}

// Kernels, which compute nothing: torch's own, those that Triton compiles, and cuBLAS's.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstring>

#include "null_gpu.h"

using namespace null_gpu;

namespace {

char any_handle[64];
std::atomic<int> launches{0};

// A launch does not say which arguments are pointers. In Triton's kernels the first one is, by convention.
CUresult launch_compiled(const char* call, CUfunction kernel, void** arguments) {
  launch(call);
  bool is_null = arguments && !*static_cast<void**>(arguments[0]);
  record("kernel", R"("name": "%.200s", "null": %s)", reinterpret_cast<char*>(kernel), is_null ? "true" : "false");
  return CUDA_SUCCESS;
}

}  // namespace

void null_gpu::launch(const char* call) {
  touch(call);
  ++launches;
}

extern "C" {

// For Python: how many kernels and copies there have been.
int null_gpu_launches() { return launches; }

// Built into torch.

int __cudaGetKernel(const void** kernel, const void* function) { *kernel = function; return 0; }
int __cudaLaunchKernel() { launch(__func__); return 0; }

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  launch(__func__);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  launch(__func__);
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// Compiled while the program runs. A function's handle is its name.

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  touch(__func__);
  *module = reinterpret_cast<CUmodule>(any_handle);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) { return cuModuleLoadData(module, path); }

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  *kernel = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream, void** arguments, void**) {
  return launch_compiled(__func__, kernel, arguments);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig*, CUfunction kernel, void** arguments, void**) {
  return launch_compiled(__func__, kernel, arguments);
}

// cuBLAS.

int cublasCreate_v2(void** handle) { touch(__func__); *handle = new char; return 0; }
int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }

int cublasSgemm_v2() { launch(__func__); return 0; }
int cublasSgemmStridedBatched() { launch(__func__); return 0; }
int cublasGemmEx() { launch(__func__); return 0; }
int cublasGemmStridedBatchedEx() { launch(__func__); return 0; }
int cublasLtMatmul() { launch(__func__); return 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}
}

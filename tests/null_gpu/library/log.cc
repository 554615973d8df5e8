// The log of what a process asked of its GPU, as lines of JSON.
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <mutex>
#include <string>

#include "null_gpu.h"

namespace {

std::mutex guard;
// Never destroyed: torch's threads go on calling while the process exits.
std::string& lines = *new std::string;

}  // namespace

void null_gpu::record(const char* kind, const char* fields, ...) {
  char members[1024];
  va_list values;
  va_start(values, fields);
  vsnprintf(members, sizeof members, fields, values);
  va_end(values);
  std::lock_guard lock(guard);
  lines += std::string(R"({"kind": ")") + kind + R"(", )" + members + "}\n";
}

void null_gpu::synchronise(const char* call) {
  touch(call);
  record("sync", R"("call": "%s", "thread": %d)", call, gettid());
}

// For Python: the lines since the last call.
extern "C" const char* null_gpu_take_log() {
  static std::string taken;
  std::lock_guard lock(guard);
  taken.clear();
  taken.swap(lines);
  return taken.c_str();
}

// NCCL, which moves nothing and never waits for a peer. It logs each call, so that ranks' calls can be compared.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "null_gpu.h"

using namespace null_gpu;

namespace {

// nccl.h needs headers that torch does not bring, so these repeat its numbering.
constexpr int kSuccess = 0, kInvalidArgument = 4, kVersion = 23007;
constexpr int kNone = -1, kUnknown = 0;
constexpr struct {
  const char* name;
  size_t bytes;
} kTypes[] = {{"int8", 1},    {"uint8", 1},   {"int32", 4},   {"uint32", 4},   {"int64", 8},       {"uint64", 8},
              {"float16", 2}, {"float32", 4}, {"float64", 8}, {"bfloat16", 2}, {"float8_e4m3", 1}, {"float8_e5m2", 1}};
constexpr const char* kReductions[] = {"sum", "product", "max", "min", "average"};

struct UniqueId {
  char text[128];
};

struct Communicator {
  std::string name;  // the same for all members
  int size, member, device;
  int splits = 0;
};

// The calls between ncclGroupStart and ncclGroupEnd are one launch.
thread_local int group_depth = 0;
thread_local long group_launch = 0;
std::atomic<long> launches{0};

int create(Communicator** made, const std::string& name, int size, int member) {
  // NCCL reads each of its variables once.
  static const bool ordered = atoi(getenv("NCCL_LAUNCH_ORDER_IMPLICIT") ?: "0");
  touch("ncclCommInitRank");
  *made = new Communicator{name, size, member, current_device()};
  record("communicator", R"("name": "%s", "size": %d, "member": %d, "ordered": %s)", name.c_str(), size, member,
         ordered ? "true" : "false");
  return kSuccess;
}

// `count` is NCCL's own argument. The buffers hold it `read` and `written` times, and must be on the device.
int call(const char* name, Communicator* group, size_t count, int type, int reduction, int peer, const void* source,
         int read, const void* target, int written) {
  auto fits = [&](const void* buffer, int times) {
    return !(count && times) || place_of(buffer, times * count * kTypes[type].bytes) == group->device;
  };
  if (!fits(source, read) || !fits(target, written)) return kInvalidArgument;
  record("nccl",
         R"("launch": %ld, "communicator": "%s", "call": "%s", "count": %zu, "type": "%s", "reduction": "%s", )"
         R"("peer": %d)",
         group_depth ? group_launch : ++launches, group->name.c_str(), name, count, kTypes[type].name,
         reduction == kNone ? "" : reduction < 5 ? kReductions[reduction] : "custom", peer);
  return kSuccess;
}

}  // namespace

extern "C" {

// For Python: how many calls there have been, with a group as one.
int null_gpu_nccl_launches() { return launches; }

int ncclGetVersion(int* version) { *version = kVersion; return kSuccess; }

int ncclGetUniqueId(UniqueId* id) {
  static std::atomic<int> made{0};
  *id = {};
  snprintf(id->text, sizeof id->text, "%d-%d", getpid(), made++);
  return kSuccess;
}

int ncclCommInitRank(Communicator** made, int size, UniqueId id, int member) {
  return create(made, id.text, size, member);
}

int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int member, void*) {
  return create(made, id.text, size, member);
}

// Only the peers know how many share the colour, so the size stays unknown. torch's keys count from 0.
int ncclCommSplit(Communicator* parent, int colour, int key, Communicator** made, void*) {
  std::string name = parent->name + "/" + std::to_string(parent->splits++) + ":" + std::to_string(colour);
  *made = nullptr;
  return colour < 0 ? kSuccess : create(made, name, kUnknown, key);
}

int ncclCommCount(Communicator* group, int* size) { *size = group->size; return kSuccess; }
int ncclCommUserRank(Communicator* group, int* member) { *member = group->member; return kSuccess; }
int ncclCommGetAsyncError(Communicator*, int* error) { *error = kSuccess; return kSuccess; }

int ncclCommDestroy(Communicator* group) {
  if (group) record("destroyed", R"("name": "%s")", group->name.c_str());
  return kSuccess;
}

int ncclCommAbort(Communicator* group) {
  if (group) record("aborted", R"("name": "%s")", group->name.c_str());
  return kSuccess;
}

int ncclGroupStart() {
  if (!group_depth++) group_launch = ++launches;
  return kSuccess;
}

int ncclGroupEnd() { --group_depth; return kSuccess; }

int ncclAllReduce(const void* source, void* target, size_t count, int type, int reduction, Communicator* group) {
  return call("all_reduce", group, count, type, reduction, kNone, source, 1, target, 1);
}

int ncclReduceScatter(const void* source, void* target, size_t count, int type, int reduction, Communicator* group) {
  return call("reduce_scatter", group, count, type, reduction, kNone, source, group->size, target, 1);
}

int ncclAllGather(const void* source, void* target, size_t count, int type, Communicator* group) {
  return call("all_gather", group, count, type, kNone, kNone, source, 1, target, group->size);
}

int ncclReduce(const void* source, void* target, size_t count, int type, int reduction, int root, Communicator* group) {
  return call("reduce", group, count, type, reduction, root, source, 1, target, root == group->member);
}

int ncclBroadcast(const void* source, void* target, size_t count, int type, int root, Communicator* group) {
  return call("broadcast", group, count, type, kNone, root, source, root == group->member, target, 1);
}

int ncclBcast(void* buffer, size_t count, int type, int root, Communicator* group) {
  return ncclBroadcast(buffer, buffer, count, type, root, group);
}

int ncclAlltoAll(const void* source, void* target, size_t count, int type, Communicator* group) {
  return call("all_to_all", group, count, type, kNone, kNone, source, group->size, target, group->size);
}

int ncclSend(const void* source, size_t count, int type, int peer, Communicator* group) {
  return call("send", group, count, type, kNone, peer, source, 1, nullptr, 0);
}

int ncclRecv(void* target, size_t count, int type, int peer, Communicator* group) {
  return call("receive", group, count, type, kNone, peer, nullptr, 0, target, 1);
}
}

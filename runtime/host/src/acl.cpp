// ACL on the CPU, for the generated project. It checks each call, but keeps no trace and so finds no races.
#include "acl/acl.h"

#include <cstdio>
#include <cstdlib>

#include "core.h"

namespace ascforge {
namespace {

constexpr int64_t kAllocationAlignment = 512;

std::vector<Allocation> g_allocations;
bool g_initialised = false;
int g_stream;

bool on_device(const void* address, size_t bytes) {
    for (const Allocation& allocation : g_allocations) {
        const uintptr_t offset =
            reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(allocation.address);
        if (offset < static_cast<uintptr_t>(allocation.bytes)) return bytes <= allocation.bytes - offset;
    }
    return false;
}

aclError valid_if(bool condition) { return condition ? ACL_SUCCESS : ACL_ERROR_INVALID_PARAM; }

void print_and_exit(const char* kind, const char* message) {
    std::fprintf(stderr, "%s:%d: %s: %s (kernel %s, %s core %d)\n", g_core->label.file, g_core->label.line,
                 kind, message, g_launch->kernel, g_core->cube ? "cube" : "vector", g_core->index);
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
}

}  // namespace

void launch(const char* name, Entry kernel, Cores cores, uint8_t* const* arguments) {
    Launch one{name, cores, g_allocations, print_and_exit};
    run(one, kernel, arguments);
}

}  // namespace ascforge

using namespace ascforge;

aclError aclInit(const char*) {
    if (g_initialised) return ACL_ERROR_REPEAT_INITIALIZE;
    g_initialised = true;
    return ACL_SUCCESS;
}

aclError aclFinalize() {
    g_initialised = false;
    return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t device) { return valid_if(g_initialised && device == 0); }
aclError aclrtResetDevice(int32_t device) { return valid_if(device == 0); }

aclError aclrtCreateStream(aclrtStream* stream) {
    *stream = &g_stream;
    return valid_if(g_initialised);
}

aclError aclrtDestroyStream(aclrtStream stream) { return valid_if(stream == &g_stream); }
aclError aclrtSynchronizeStream(aclrtStream stream) { return valid_if(stream == &g_stream); }

aclError aclrtMalloc(void** address, size_t size, aclrtMemMallocPolicy) {
    if (!g_initialised || size == 0) return ACL_ERROR_INVALID_PARAM;
    *address = std::aligned_alloc(kAllocationAlignment, round_up(size, kAllocationAlignment));
    if (!*address) return ACL_ERROR_BAD_ALLOC;
    g_allocations.push_back(
        {"its allocation", static_cast<uint8_t*>(*address), static_cast<int64_t>(size), true});
    fill_junk(g_allocations.back().address, size);
    return ACL_SUCCESS;
}

aclError aclrtFree(void* address) {
    for (auto found = g_allocations.begin(); found != g_allocations.end(); ++found) {
        if (found->address != address) continue;
        std::free(address);
        g_allocations.erase(found);
        return ACL_SUCCESS;
    }
    return ACL_ERROR_INVALID_PARAM;
}

aclError aclrtMemcpy(void* dst, size_t room, const void* src, size_t count, aclrtMemcpyKind kind) {
    if (count > room || !on_device(kind == ACL_MEMCPY_HOST_TO_DEVICE ? dst : src, count))
        return ACL_ERROR_INVALID_PARAM;
    std::memcpy(dst, src, count);
    return ACL_SUCCESS;
}

// ACL on the CPU, for the generated project. It checks each call, but keeps no trace and so finds no races.
#include "acl/acl.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <mutex>
#include <utility>

#include "core.h"

namespace ascforge {
namespace {

constexpr int64_t kAllocationAlignment = 512;

// A context is the address of its device, and a stream that of an element of `streams`.
struct Device {
    std::vector<Allocation> allocations;
    std::list<char> streams;
    bool open = false;
};

std::mutex g_mutex;  // over all that follows, and over the cores, which run one launch at a time
Device g_devices[2];
bool g_initialised = false;

thread_local Device* t_device = nullptr;
thread_local aclError t_last_error = ACL_SUCCESS;
thread_local std::vector<Allocation> t_borrowed;

aclError noted(aclError status) {
    if (status != ACL_SUCCESS) t_last_error = status;
    return status;
}

aclError valid_if(bool condition) { return condition ? ACL_SUCCESS : noted(ACL_ERROR_INVALID_PARAM); }

// Makes a call that needs the thread's device.
template <typename Call>
aclError on_device(Call call) {
    const std::lock_guard<std::mutex> lock(g_mutex);
    return noted(t_device && t_device->open ? call(*t_device) : ACL_ERROR_RT_CONTEXT_NULL);
}

bool is_allocated(const Device& device, const void* address, size_t bytes) {
    for (const Allocation& allocation : device.allocations) {
        const uintptr_t offset =
            reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(allocation.address);
        if (offset < static_cast<uintptr_t>(allocation.bytes)) return bytes <= allocation.bytes - offset;
    }
    return false;
}

// NULL is the device's default stream.
aclError check_stream(const Device& device, aclrtStream stream) {
    const auto is_it = [stream](const char& own) { return &own == stream; };
    const bool known = !stream || std::any_of(device.streams.begin(), device.streams.end(), is_it);
    return known ? ACL_SUCCESS : ACL_ERROR_RT_STREAM_CONTEXT;
}

bool is_device(int32_t number) { return number >= 0 && number < static_cast<int32_t>(std::size(g_devices)); }

void print_and_exit(const char* kind, const char* message) {
    std::fprintf(stderr, "%s:%d: %s: %s (kernel %s, %s core %d)\n", g_core->label.file, g_core->label.line,
                 kind, message, g_launch->kernel, g_core->cube ? "cube" : "vector", g_core->index);
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
}

}  // namespace

void launch(const char* name, Entry kernel, Cores cores, uint8_t* const* arguments, void* stream) {
    const auto run_on = [&](const std::vector<Allocation>& allocations) {
        Launch one{name, cores, allocations, print_and_exit};
        run(one, kernel, arguments);
    };
    if (!t_borrowed.empty()) {
        const std::lock_guard<std::mutex> lock(g_mutex);
        return run_on(t_borrowed);
    }
    on_device([&](Device& device) {
        const aclError status = check_stream(device, stream);
        if (status == ACL_SUCCESS) run_on(device.allocations);
        return status;
    });
}

void BorrowedMemory::add(void* address, uint64_t bytes) {
    t_borrowed.push_back({"its tensor", static_cast<uint8_t*>(address), static_cast<int64_t>(bytes), true});
}

BorrowedMemory::~BorrowedMemory() { t_borrowed.clear(); }

}  // namespace ascforge

using namespace ascforge;

aclError aclInit(const char*) {
    const std::lock_guard<std::mutex> lock(g_mutex);
    if (g_initialised) return ACL_ERROR_REPEAT_INITIALIZE;
    g_initialised = true;
    return ACL_SUCCESS;
}

aclError aclFinalize() {
    const std::lock_guard<std::mutex> lock(g_mutex);
    g_initialised = false;
    return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t number) {
    const std::lock_guard<std::mutex> lock(g_mutex);
    if (!g_initialised || !is_device(number)) return valid_if(false);
    t_device = &g_devices[number];
    t_device->open = true;
    return ACL_SUCCESS;
}

aclError aclrtResetDevice(int32_t number) {
    const std::lock_guard<std::mutex> lock(g_mutex);
    if (!is_device(number)) return valid_if(false);
    for (const Allocation& allocation : g_devices[number].allocations) std::free(allocation.address);
    g_devices[number] = {};
    return ACL_SUCCESS;
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
    return on_device([&](Device& device) {
        *context = &device;
        return ACL_SUCCESS;
    });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
    const std::lock_guard<std::mutex> lock(g_mutex);
    if (!context || !static_cast<Device*>(context)->open) return valid_if(false);
    t_device = static_cast<Device*>(context);
    return ACL_SUCCESS;
}

aclError aclrtGetLastError(aclrtLastErrLevel) { return std::exchange(t_last_error, ACL_SUCCESS); }

aclError aclrtCreateStream(aclrtStream* stream) {
    return on_device([&](Device& device) {
        *stream = &device.streams.emplace_back();
        return ACL_SUCCESS;
    });
}

aclError aclrtDestroyStream(aclrtStream stream) {
    return on_device([&](Device& device) {
        const aclError status = check_stream(device, stream);
        device.streams.remove_if([stream](const char& own) { return &own == stream; });
        return status;
    });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
    return on_device([&](Device& device) { return check_stream(device, stream); });
}

aclError aclrtMalloc(void** address, size_t size, aclrtMemMallocPolicy) {
    return on_device([&](Device& device) {
        if (size == 0) return ACL_ERROR_INVALID_PARAM;
        *address = std::aligned_alloc(kAllocationAlignment, round_up(size, kAllocationAlignment));
        if (!*address) return ACL_ERROR_BAD_ALLOC;
        device.allocations.push_back(
            {"its allocation", static_cast<uint8_t*>(*address), static_cast<int64_t>(size), true});
        fill_junk(device.allocations.back().address, size);
        return ACL_SUCCESS;
    });
}

aclError aclrtFree(void* address) {
    return on_device([&](Device& device) {
        for (auto found = device.allocations.begin(); found != device.allocations.end(); ++found) {
            if (found->address != address) continue;
            std::free(address);
            device.allocations.erase(found);
            return ACL_SUCCESS;
        }
        return ACL_ERROR_INVALID_PARAM;
    });
}

aclError aclrtMemcpy(void* dst, size_t room, const void* src, size_t count, aclrtMemcpyKind kind) {
    return on_device([&](Device& device) {
        if (count > room || (kind != ACL_MEMCPY_DEVICE_TO_HOST && !is_allocated(device, dst, count)) ||
            (kind != ACL_MEMCPY_HOST_TO_DEVICE && !is_allocated(device, src, count)))
            return ACL_ERROR_INVALID_PARAM;
        std::memcpy(dst, src, count);
        return ACL_SUCCESS;
    });
}

aclError aclrtMemset(void* address, size_t room, int32_t value, size_t count) {
    return on_device([&](Device& device) {
        if (count > room || !is_allocated(device, address, count)) return ACL_ERROR_INVALID_PARAM;
        std::memset(address, value, count);
        return ACL_SUCCESS;
    });
}

// Runs the cores of a launch, one at a time and always in the same order, and the flags between them.
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core.h"

namespace ascforge {
namespace {

constexpr int kMembers = 3;

// Fills a core's memories with junk. Only one group runs at a time, so all share three cores' worth.
void give_memory(Core& core, int member) {
    static std::vector<uint8_t> pool[kMembers][kSpaces];
    for (int space = static_cast<int>(Space::kUb); space < kSpaces; ++space) {
        if (core.cube == (space == static_cast<int>(Space::kUb))) continue;
        std::vector<uint8_t>& memory = pool[member][space];
        memory.resize(capacity(static_cast<Space>(space)));
        fill_junk(memory.data(), memory.size());
        core.memory[space] = memory.data();
    }
}

void run_core(Core& core, Entry kernel, uint8_t* const* arguments) {
    g_core = &core;
    kernel(arguments);
    ++g_progress;
}

// A cube core (member 0) and its two vector cores. Each has a thread only to keep its stack while it waits.
class Group {
public:
    Group(Launch& launch, int block) {
        Core* vectors = &launch.cores[launch.size.cube + 2 * block];
        members_[0].core = &launch.cores[block];
        members_[1].core = vectors;
        members_[2].core = vectors + 1;
    }

    void run(Entry kernel, uint8_t* const* arguments) {
        for (int member = 0; member < kMembers; ++member) give_memory(*members_[member].core, member);
        std::thread threads[kMembers];
        for (int member = 0; member < kMembers; ++member) {
            threads[member] = std::thread([this, member, kernel, arguments] {
                await_turn(member);
                run_core(*members_[member].core, kernel, arguments);
                members_[member].ended = true;
                pass_turn();
            });
        }
        for (std::thread& thread : threads) thread.join();
    }

    void set(int id) {
        for (int side = 0; side < 2; ++side) {
            if (turn_ == 0) ++to_vector_[side][id];
            if (turn_ == side + 1) ++to_cube_[side][id];
        }
    }

    void wait(int id) {
        const int member = turn_;
        members_[member].awaited = id;
        if (!can_run(member)) {
            pass_turn();
            await_turn(member);
        }
        members_[member].awaited = -1;
        g_core = members_[member].core;
        for (int side = 0; side < 2; ++side) {
            if (member == 0) --to_cube_[side][id];
            if (member == side + 1) --to_vector_[side][id];
        }
    }

private:
    struct Member {
        Core* core = nullptr;
        int awaited = -1;
        bool ended = false;
    };

    bool can_run(int member) const {
        const int id = members_[member].awaited;
        if (members_[member].ended || id < 0) return !members_[member].ended;
        return member == 0 ? to_cube_[0][id] && to_cube_[1][id] : to_vector_[member - 1][id];
    }

    void await_turn(int member) {
        std::unique_lock<std::mutex> lock(mutex_);
        changed_.wait(lock, [&] { return turn_ == member; });
    }

    void pass_turn() {
        for (int member = 0; member < kMembers; ++member) {
            if (!can_run(member)) continue;
            const std::lock_guard<std::mutex> lock(mutex_);
            turn_ = member;
            changed_.notify_all();
            return;
        }
        for (const Member& member : members_) {
            if (member.ended) continue;
            g_core = member.core;
            fail("deadlock",
                 "waits for flag %d, but every core that could set it has ended or is waiting too",
                 member.awaited);
        }
    }

    Member members_[kMembers];
    int to_vector_[2][kCrossIds] = {};
    int to_cube_[2][kCrossIds] = {};
    int turn_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
};

Group* g_group = nullptr;

Group& group_for_flag(const char* call, int32_t id, Site site) {
    enter(call, site);
    if (!g_group) fail("deadlock", "cross-core flags need a __mix__ kernel");
    check_range("the flag's id", id, 0, kCrossIds - 1);
    return *g_group;
}

}  // namespace

void run(Launch& launch, Entry kernel, uint8_t* const* arguments) {
    g_launch = &launch;
    for (int i = 0; i < launch.size.cube; ++i) launch.cores.push_back({true, i});
    for (int i = 0; i < launch.size.vector; ++i) launch.cores.push_back({false, i});
    if (launch.size.cube && launch.size.vector) {
        for (int block = 0; block < launch.size.cube; ++block) {
            Group group(launch, block);
            g_group = &group;
            group.run(kernel, arguments);
            g_group = nullptr;
        }
    } else {
        for (Core& core : launch.cores) {
            give_memory(core, 0);
            run_core(core, kernel, arguments);
        }
    }
    g_core = nullptr;
    g_launch = nullptr;
}

void set_cross_flag(pipe_t pipe, int32_t id, Site site) {
    group_for_flag("CrossCoreSetFlag", id, site).set(id);
    record(Record::kCrossSet, pipe, id);
}

void wait_cross_flag(int32_t id, Site site) {
    group_for_flag("CrossCoreWaitFlag", id, site).wait(id);
    record(Record::kCrossWait, PIPE_S, id);
}

bool on_cube_core() { return g_core->cube; }

void saturate_floats(bool saturate) { g_core->saturate = saturate; }

}  // namespace ascforge

namespace AscendC {

using ascforge::g_core;
using ascforge::g_launch;

int64_t GetBlockIdx() { return g_core->index; }
int64_t GetBlockNum() { return g_launch->size.cube ? g_launch->size.cube : g_launch->size.vector; }
int64_t GetSubBlockNum() { return !g_core->cube && g_launch->size.cube ? 2 : 1; }
int64_t GetSubBlockIdx() { return g_core->index % GetSubBlockNum(); }
int64_t GetTaskRatio() { return GetSubBlockNum(); }

}  // namespace AscendC

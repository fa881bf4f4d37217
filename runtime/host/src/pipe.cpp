// TPipe, buffers, queues and the flags within a core. Whether flags pair up is the checker's business.
#include <cinttypes>

#include "core.h"

namespace ascforge {
namespace {

using AscendC::TPosition;

constexpr int kMostBuffers = 64;
constexpr int kCubeHeldIds = 3;
constexpr uint8_t kCubeHeldEvent = event(PIPE_M, PIPE_MTE1);

struct Position {
    Space space;
    pipe_t producer;
    pipe_t consumer;
};

Position describe(TPosition position) {
    switch (position) {
        case TPosition::A1:
        case TPosition::B1:
        case TPosition::C1: return {Space::kL1, PIPE_MTE2, PIPE_MTE1};
        case TPosition::A2: return {Space::kL0a, PIPE_MTE1, PIPE_M};
        case TPosition::B2: return {Space::kL0b, PIPE_MTE1, PIPE_M};
        case TPosition::C2: return {Space::kBt, PIPE_MTE1, PIPE_M};
        case TPosition::CO1: return {Space::kL0c, PIPE_M, PIPE_FIX};
        case TPosition::VECIN: return {Space::kUb, PIPE_MTE2, PIPE_V};
        case TPosition::VECOUT: return {Space::kUb, PIPE_V, PIPE_MTE3};
        case TPosition::VECCALC: return {Space::kUb, PIPE_V, PIPE_V};
        default: fail("memory", "this position is not in a core's own memory");
    }
}

PipeState& open_state(const char* call, Site site) {
    enter(call, site);
    if (!g_core->pipe.object) fail("queue", "there is no live TPipe");
    return g_core->pipe;
}

View fit(Space space, Type type, int64_t address, int64_t bytes) {
    if (address + bytes > capacity(space)) {
        fail("capacity", "%" PRId64 " bytes from byte %" PRId64 " do not fit the %" PRId64 " bytes of %s",
             bytes, address, capacity(space), name_of(space));
    }
    return {space, type, -1, address, address + bytes};
}

View allocate(PipeState& pipe, Space space, int64_t bytes) {
    if (++pipe.buffer_count > kMostBuffers) fail("capacity", "a kernel has at most %d buffers", kMostBuffers);
    int64_t& used = pipe.used[static_cast<int>(space)];
    const View view = fit(space, kU8, used, round_up(bytes, kBlock));
    used = view.end;
    return view;
}

int8_t free_id(uint8_t which) {
    for (int8_t id = 0; id < kEventIds; ++id) {
        if (!(g_core->pipe.taken_ids[which] >> id & 1)) return id;
    }
    fail("event id", "all %d ids of this event are taken", kEventIds);
}

int8_t take_id(uint8_t which) {
    const int8_t id = free_id(which);
    g_core->pipe.taken_ids[which] |= 1 << id;
    return id;
}

void give_back_id(uint8_t which, int32_t id) { g_core->pipe.taken_ids[which] &= ~(1 << id); }

void signal(QueueBuffer& buffer, uint8_t which) {
    if (which / kPipes == which % kPipes) return;
    buffer.flag = take_id(which);
    record(Record::kSet, which, buffer.flag);
}

void await(QueueBuffer& buffer, uint8_t which) {
    if (buffer.flag < 0) return;
    record(Record::kWait, which, buffer.flag);
    give_back_id(which, buffer.flag);
    buffer.flag = -1;
}

Queue& find_queue(const char* call, QueueId id, Site site) {
    PipeState& pipe = open_state(call, site);
    if (id < 0 || static_cast<size_t>(id) >= pipe.queues.size())
        fail("queue", "InitBuffer was not called for this queue");
    return pipe.queues[id];
}

QueueBuffer& held_buffer(QueueId id, const View& tensor) {
    std::vector<QueueBuffer>& buffers = g_core->pipe.buffers;
    if (static_cast<size_t>(tensor.allocation) >= buffers.size() || buffers[tensor.allocation].queue != id) {
        fail("queue", "the tensor did not come from this queue");
    }
    QueueBuffer& buffer = buffers[tensor.allocation];
    if (buffer.state != QueueBuffer::kHeld) {
        fail("queue", "the tensor is already %s",
             buffer.state == QueueBuffer::kFree ? "free" : "in the queue");
    }
    return buffer;
}

bool holds_cube_ids() { return !kIs950 && g_core->cube; }

}  // namespace

void open_pipe(void* object, Site site) {
    enter("TPipe", site);
    if (g_core->pipe.object) fail("queue", "a kernel has one TPipe at a time");
    g_core->pipe.object = object;
    for (int i = 0; holds_cube_ids() && i < kCubeHeldIds; ++i) {
        record(Record::kSet, kCubeHeldEvent, take_id(kCubeHeldEvent));
    }
}

void close_pipe(Site site) {
    PipeState& pipe = open_state("~TPipe", site);
    for (QueueBuffer& buffer : pipe.buffers) {
        if (buffer.state == QueueBuffer::kFree) await(buffer, pipe.queues[buffer.queue].emptied);
    }
    for (int id = 0; holds_cube_ids() && id < kCubeHeldIds; ++id) record(Record::kWait, kCubeHeldEvent, id);
    record(Record::kBarrier, PIPE_ALL, 0);
    pipe = {};
}

void* current_pipe(Site site) { return open_state("GetTPipePtr", site).object; }

View local_view(TPosition position, Type type, int64_t address, int64_t bytes, Site site) {
    enter("LocalTensor", site);
    const View view = fit(describe(position).space, type, address, bytes);
    int64_t& used = g_core->pipe.used[static_cast<int>(view.space)];
    if (!g_core->pipe.object) used = larger(used, view.end);
    return view;
}

View init_buffer(TPosition position, int64_t bytes, Site site) {
    PipeState& pipe = open_state("InitBuffer", site);
    return allocate(pipe, describe(position).space, bytes);
}

View part_of_buffer(const View& buffer, int64_t offset, int64_t bytes, Site site) {
    enter("TBuf", site);
    if (buffer.space == Space::kNone) fail("queue", "InitBuffer was not called for this buffer");
    if (offset % kBlock) fail("alignment", "the offset %" PRId64 " is not a multiple of 32 bytes", offset);
    if (offset + bytes > buffer.end - buffer.start) {
        fail("capacity", "%" PRId64 " bytes from byte %" PRId64 " do not fit a buffer of %" PRId64, bytes,
             offset, buffer.end - buffer.start);
    }
    return {buffer.space, buffer.type, -1, buffer.start + offset, buffer.start + offset + bytes};
}

QueueId init_queue(TPosition from, TPosition to, int depth, int buffers, int64_t bytes, Site site) {
    PipeState& pipe = open_state("InitBuffer", site);
    check_range("num", buffers, 1, kMostBuffers);
    const Position source = describe(from == TPosition::GM ? to : from);
    const Position destination = describe(to == TPosition::GM ? from : to);
    check_modelled(source.space == destination.space, "a queue between two of a core's memories");
    const QueueId id = static_cast<QueueId>(pipe.queues.size());
    const uint8_t filled = event(source.producer, destination.consumer);
    const uint8_t emptied = event(destination.consumer, source.producer);
    pipe.queues.push_back({filled, emptied, depth, static_cast<int>(pipe.buffers.size()), buffers});
    for (int i = 0; i < buffers; ++i) {
        View view = allocate(pipe, source.space, bytes);
        view.allocation = static_cast<int32_t>(pipe.buffers.size());
        pipe.buffers.push_back({view, id});
    }
    return id;
}

View alloc_tensor(QueueId id, Site site) {
    Queue& queue = find_queue("AllocTensor", id, site);
    for (int tried = 0; tried < queue.buffers; ++tried) {
        QueueBuffer& buffer = g_core->pipe.buffers[queue.first_buffer + queue.cursor];
        queue.cursor = (queue.cursor + 1) % queue.buffers;
        if (buffer.state != QueueBuffer::kFree) continue;
        await(buffer, queue.emptied);
        buffer.state = QueueBuffer::kHeld;
        return buffer.view;
    }
    fail("deadlock", "all %d buffers of the queue are in use; a FreeTensor is missing", queue.buffers);
}

void enqueue(QueueId id, const View& tensor, Site site) {
    Queue& queue = find_queue("EnQue", id, site);
    QueueBuffer& buffer = held_buffer(id, tensor);
    if (static_cast<int>(queue.waiting.size()) == queue.depth)
        fail("queue", "the queue's depth of %d is used up", queue.depth);
    signal(buffer, queue.filled);
    buffer.state = QueueBuffer::kQueued;
    queue.waiting.push_back(tensor.allocation);
}

View dequeue(QueueId id, Site site) {
    Queue& queue = find_queue("DeQue", id, site);
    if (queue.waiting.empty()) fail("queue", "the queue is empty; an EnQue is missing");
    QueueBuffer& buffer = g_core->pipe.buffers[queue.waiting.front()];
    queue.waiting.erase(queue.waiting.begin());
    await(buffer, queue.filled);
    buffer.state = QueueBuffer::kHeld;
    return buffer.view;
}

void free_tensor(QueueId id, const View& tensor, Site site) {
    const Queue& queue = find_queue("FreeTensor", id, site);
    QueueBuffer& buffer = held_buffer(id, tensor);
    signal(buffer, queue.emptied);
    buffer.state = QueueBuffer::kFree;
}

int32_t queued_tensors(QueueId id, Site site) {
    return static_cast<int32_t>(find_queue("TQue", id, site).waiting.size());
}

int8_t fetch_event(uint8_t which, Site site) {
    open_state("FetchEventID", site);
    return free_id(which);
}

int8_t alloc_event(uint8_t which, Site site) {
    open_state("AllocEventID", site);
    return take_id(which);
}

void release_event(uint8_t which, int32_t id, Site site) {
    open_state("ReleaseEventID", site);
    check_range("the event id", id, 0, kEventIds - 1);
    give_back_id(which, id);
}

void set_flag(uint8_t which, int32_t id, Site site) {
    enter("SetFlag", site);
    record(Record::kSet, which, id);
}

void wait_flag(uint8_t which, int32_t id, Site site) {
    enter("WaitFlag", site);
    record(Record::kWait, which, id);
}

void barrier(pipe_t pipe, Site site) {
    enter("PipeBarrier", site);
    record(Record::kBarrier, pipe, 0);
}

}  // namespace ascforge

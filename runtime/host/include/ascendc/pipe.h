// TPipe, which hands out memory and event ids, with its buffers and queues.
#pragma once

#include "system.h"
#include "tensor.h"

namespace ascforge {

// A queue by number; its state lives with the core. -1 until InitBuffer.
using QueueId = int32_t;

void open_pipe(void* pipe, Site site);
void close_pipe(Site site);
void* current_pipe(Site site);
View init_buffer(AscendC::TPosition position, int64_t bytes, Site site);
View part_of_buffer(const View& buffer, int64_t offset, int64_t bytes, Site site);
QueueId init_queue(AscendC::TPosition from, AscendC::TPosition to, int depth, int buffers, int64_t bytes,
                   Site site);
View alloc_tensor(QueueId queue, Site site);
void enqueue(QueueId queue, const View& tensor, Site site);
View dequeue(QueueId queue, Site site);
void free_tensor(QueueId queue, const View& tensor, Site site);
int32_t queued_tensors(QueueId queue, Site site);
int8_t fetch_event(uint8_t event, Site site);
int8_t alloc_event(uint8_t event, Site site);
void release_event(uint8_t event, int32_t id, Site site);

}  // namespace ascforge

namespace AscendC {

template <TPosition src, TPosition dst, int32_t depth, auto mask = 0>
class TQueBind {
    static_assert(depth > 0, "the host header has no queues of depth 0");

public:
    template <typename T>
    LocalTensor<T> AllocTensor(ASCFORGE_SITE) {
        return LocalTensor<T>(ascforge::alloc_tensor(id_, site));
    }

    template <typename T>
    bool EnQue(const LocalTensor<T>& tensor, ASCFORGE_SITE) {
        ascforge::enqueue(id_, tensor.view_, site);
        return true;
    }

    template <typename T>
    LocalTensor<T> DeQue(ASCFORGE_SITE) {
        return LocalTensor<T>(ascforge::dequeue(id_, site));
    }

    template <typename T>
    void FreeTensor(LocalTensor<T>& tensor, ASCFORGE_SITE) {
        ascforge::free_tensor(id_, tensor.view_, site);
    }

    int32_t GetTensorCountInQue(ASCFORGE_SITE) { return ascforge::queued_tensors(id_, site); }
    bool HasTensorInQue(ASCFORGE_SITE) { return GetTensorCountInQue(site) > 0; }
    bool VacantInQue(ASCFORGE_SITE) { return GetTensorCountInQue(site) < depth; }

private:
    friend class TPipe;
    ascforge::QueueId id_ = -1;
};

template <TPosition pos, int32_t depth, auto mask = 0>
class TQue : public TQueBind<pos, pos, depth, mask> {};

template <TPosition pos = TPosition::LCM>
class TBuf {
public:
    template <typename T>
    LocalTensor<T> Get(ASCFORGE_SITE) {
        return LocalTensor<T>(ascforge::part_of_buffer(view_, 0, view_.end - view_.start, site));
    }

    template <typename T>
    LocalTensor<T> Get(uint32_t len, ASCFORGE_SITE) {
        return GetWithOffset<T>(len, 0, site);
    }

    template <typename T>
    LocalTensor<T> GetWithOffset(uint32_t size, uint32_t bufOffset, ASCFORGE_SITE) {
        return LocalTensor<T>(ascforge::part_of_buffer(view_, bufOffset, size * int64_t{sizeof(T)}, site));
    }

private:
    friend class TPipe;
    ascforge::View view_;
};

class TPipe {
public:
    TPipe(ASCFORGE_SITE) : site_(site) { ascforge::open_pipe(this, site); }
    TPipe(const TPipe&) = delete;
    TPipe& operator=(const TPipe&) = delete;
    ~TPipe() { Destroy(site_); }

    void Destroy(ASCFORGE_SITE) {
        if (open_) ascforge::close_pipe(site);
        open_ = false;
    }

    void Reset(ASCFORGE_SITE) {
        Destroy(site);
        ascforge::open_pipe(this, site);
        open_ = true;
    }

    template <TPosition src, TPosition dst, int32_t depth, auto mask>
    bool InitBuffer(TQueBind<src, dst, depth, mask>& que, uint8_t num, uint32_t len, ASCFORGE_SITE) {
        que.id_ = ascforge::init_queue(src, dst, depth, num, len, site);
        return true;
    }

    template <TPosition pos>
    bool InitBuffer(TBuf<pos>& buf, uint32_t len, ASCFORGE_SITE) {
        buf.view_ = ascforge::init_buffer(pos, len, site);
        return true;
    }

    template <HardEvent evt>
    TEventID AllocEventID(ASCFORGE_SITE) {
        return ascforge::alloc_event(static_cast<uint8_t>(evt), site);
    }

    template <HardEvent evt>
    void ReleaseEventID(TEventID id, ASCFORGE_SITE) {
        ascforge::release_event(static_cast<uint8_t>(evt), id, site);
    }

    template <HardEvent evt>
    TEventID FetchEventID(ASCFORGE_SITE) {
        return FetchEventID(evt, site);
    }
    TEventID FetchEventID(HardEvent evt, ASCFORGE_SITE) {
        return ascforge::fetch_event(static_cast<uint8_t>(evt), site);
    }

private:
    ascforge::Site site_;
    bool open_ = true;
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr(ASCFORGE_SITE) {
    return static_cast<AscendC::TPipe*>(ascforge::current_pipe(site));
}

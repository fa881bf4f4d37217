#include "repeats.h"

#include <cinttypes>

namespace ascforge {
namespace {

const char* const kRoleNames[] = {"dst", "src0", "src1"};

}  // namespace

bool begin_vector(const char* call, int64_t count, Site site) {
    begin(call, PIPE_V, site);
    if (g_core->cube) fail("memory", "a cube core has no vector unit");
    if (count < 0) fail("field", "the count is %" PRId64, count);
    if (count == 0 && kIs950)
        fail("field", "on 950 a count of 0 is not promised to do nothing; branch around the call");
    return count > 0;
}

Lanes::Lanes(const Extent& extent, int64_t widest_element)
    : extent_(extent),
      per_repeat_(kRepeat / widest_element),
      repeats_(extent.strided ? extent.count : ceil_div(extent.count, per_repeat_)) {
    if (!extent.strided) return;
    const uint64_t* bits = extent.mask.bits;
    check_range("repeatTime", extent.count, 0, 255);
    if (!bits) check_range("mask", static_cast<int64_t>(extent.mask.count), 1, per_repeat_);
    for (int64_t lane = 0; lane < per_repeat_; ++lane) {
        active_[lane] =
            bits ? bits[lane / 64] >> lane % 64 & 1 : static_cast<uint64_t>(lane) < extent.mask.count;
        if (active_[lane]) reach_ = lane + 1;
    }
    if (!reach_) fail("field", "the mask selects no lane");
}

int64_t Lanes::reach(int64_t repeat) const {
    return extent_.strided ? reach_ : smaller(per_repeat_, extent_.count - repeat * per_repeat_);
}

Stream::Stream(const Lanes& lanes, Role role, Operand operand, Type scalar_type)
    : lanes_(lanes), role_(role), operand_(operand) {
    if (operand.scalar) {
        size_ = size_of(scalar_type);
        for (int64_t at = 0; at < kRepeat; at += size_) std::memcpy(dense_ + at, operand.scalar, size_);
    }
    if (!operand.view) return;
    check_space(*operand.view, kRoleNames[role], Space::kUb);
    check_alignment(*operand.view, kRoleNames[role], kBlock);
    size_ = size_of(operand.view->type);
    const Extent& extent = lanes.extent();
    if (extent.strided) {
        pitch_ = extent.strides[role].repeat * kBlock;
        find_runs(extent.strides[role].block);
        declare_runs();
    } else {
        pitch_ = lanes.per_repeat() * size_;
        declare({extent.count * size_}, 0);
    }
}

void Stream::find_runs(int64_t block_stride) {
    if (role_ == kDst && block_stride == 0 && lanes_.reach(0) * size_ > kBlock)
        fail("field", "dstBlkStride is 0");
    for (int64_t lane = 0; lane < lanes_.reach(0); ++lane) {
        if (!lanes_.active(lane)) continue;
        const int64_t dense = lane * size_, offset = dense / kBlock * block_stride * kBlock + dense % kBlock;
        Run* last = run_count_ ? &runs_[run_count_ - 1] : nullptr;
        if (last && last->offset + last->bytes == offset && last->dense + last->bytes == dense) {
            last->bytes += size_;
        } else {
            runs_[run_count_++] = {offset, dense, size_};
        }
    }
}

void Stream::declare(const Span& span, int64_t offset) {
    const View part = advanced(*operand_.view, offset);
    const int64_t alignment = 1;  // a mask may start in the middle of a block
    const uint8_t* address = role_ == kDst ? write(part, kRoleNames[role_], span, alignment)
                                           : read(part, kRoleNames[role_], span, alignment);
    address_ = const_cast<uint8_t*>(address) - offset;
    reach_ = larger(reach_, offset + span.reach());
}

// Equal runs at equal distances make one region.
void Stream::declare_runs() {
    for (int first = 0, count; first < run_count_; first += count) {
        const Run* runs = runs_ + first;
        const int64_t step = first + 1 < run_count_ ? larger(runs[1].offset - runs[0].offset, 0) : 0;
        for (count = 1; first + count < run_count_; ++count) {
            if (runs[count].bytes != runs[0].bytes || runs[count].offset != runs[0].offset + count * step)
                break;
        }
        declare({runs[0].bytes, count, step, lanes_.repeats(), pitch_}, runs[0].offset);
    }
}

const uint8_t* Stream::get(int64_t repeat) {
    if (!operand_.view) return operand_.scalar ? dense_ : nullptr;
    return prepare(repeat);
}

uint8_t* Stream::prepare(int64_t repeat) {
    uint8_t* start = address_ + repeat * pitch_;
    for (int i = 0; i < run_count_; ++i)
        std::memcpy(dense_ + runs_[i].dense, start + runs_[i].offset, runs_[i].bytes);
    return run_count_ ? dense_ : start;
}

void Stream::put(int64_t repeat) {
    uint8_t* start = address_ + repeat * pitch_;
    for (int i = 0; i < run_count_; ++i)
        std::memcpy(start + runs_[i].offset, dense_ + runs_[i].dense, runs_[i].bytes);
}

void Stream::check_overlap(const Stream& source, bool chains) const {
    if (!source.operand_.view || address_ + reach_ <= source.address_ ||
        source.address_ + source.reach_ <= address_)
        return;
    if (lanes_.extent().strided) return check_blocks(source, chains && (pitch_ == 0 || source.pitch_ == 0));
    if (address_ != source.address_ || size_ > source.size_) {
        fail("overlap", "dst overlaps %s without coinciding with it", kRoleNames[source.role_]);
    }
}

void Stream::check_blocks(const Stream& source, bool chains) const {
    struct Writer {
        int64_t repeat = -1;
        int64_t block = 0;
    };
    std::vector<Writer> writers(ceil_div(reach_, kBlock));
    const int64_t dst_step = lanes_.extent().strides[kDst].block;
    const int64_t src_step = lanes_.extent().strides[source.role_].block;
    const int64_t dst_blocks = ceil_div(lanes_.reach(0) * size_, kBlock);
    const int64_t src_blocks = ceil_div(lanes_.reach(0) * source.size_, kBlock);
    for (int64_t repeat = 0; repeat < lanes_.repeats(); ++repeat) {
        for (int64_t block = 0; block < dst_blocks; ++block) {
            Writer& writer = writers[repeat * pitch_ / kBlock + block * dst_step];
            if (writer.repeat < 0 || chains) writer = {repeat, block};
        }
        for (int64_t block = 0; block < src_blocks; ++block) {
            const size_t at =
                (source.address_ - address_ + repeat * source.pitch_) / kBlock + block * src_step;
            if (at >= writers.size() || writers[at].repeat < 0) continue;
            if (writers[at].repeat < repeat ? !chains : writers[at].block != block && size_ >= source.size_) {
                fail("overlap", "repeat %" PRId64 " of %s reads a block that the call has written", repeat,
                     kRoleNames[source.role_]);
            }
        }
    }
}

}  // namespace ascforge

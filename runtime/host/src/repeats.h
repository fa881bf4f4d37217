// The operands of vector calls, cut into repeats of at most 256 bytes.
#pragma once

#include "numbers.h"

namespace ascforge {

// Starts a step on the vector pipe. False if a count of zero leaves nothing to do.
bool begin_vector(const char* call, int64_t count, Site site);

// The lanes that a call's repeats work on. The count form is dense repeats, of which the last may be short.
class Lanes {
public:
    Lanes(const Extent& extent, int64_t widest_element);

    int64_t repeats() const { return repeats_; }
    int64_t per_repeat() const { return per_repeat_; }
    int64_t reach(int64_t repeat) const;  // one more than the last active lane
    bool active(int64_t lane) const { return active_[lane]; }
    const Extent& extent() const { return extent_; }

private:
    const Extent& extent_;
    int64_t per_repeat_;
    int64_t repeats_;
    int64_t reach_ = 0;
    bool active_[kMostLanes];
};

// One operand, checked and recorded when it is made. A repeat is handed over as dense bytes.
class Stream {
public:
    enum Role { kDst, kSrc0, kSrc1 };

    Stream(const Lanes& lanes, Role role, Operand operand, Type scalar_type);

    const uint8_t* get(int64_t repeat);  // null for an absent operand
    uint8_t* prepare(int64_t repeat);    // what the destination holds now, to be changed and `put`
    void put(int64_t repeat);

    // A source coincides with this destination or keeps clear of it. With `chains` it may be an earlier
    // result.
    void check_overlap(const Stream& source, bool chains) const;

private:
    struct Run {
        int64_t offset;  // from the repeat's start in UB
        int64_t dense;
        int64_t bytes;
    };

    void find_runs(int64_t block_stride);
    void declare(const Span& span, int64_t offset);
    void declare_runs();
    void check_blocks(const Stream& source, bool chains) const;

    const Lanes& lanes_;
    Role role_;
    Operand operand_;
    int64_t size_ = 0;
    int64_t pitch_ = 0;
    int64_t reach_ = 0;
    uint8_t* address_ = nullptr;
    int run_count_ = 0;
    Run runs_[kMostLanes / 2];
    uint8_t dense_[kRepeat] = {};
};

}  // namespace ascforge

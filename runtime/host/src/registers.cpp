// Register code. A vector function is one step of the trace, with one read and one write for each tensor.
#include <cinttypes>
#include <cmath>
#include <map>

#include "numbers.h"

#if __NPU_ARCH__ == 3510

namespace ascforge {
namespace {

using AscendC::CMPMODE;
using AscendC::Reg::LoadDist;
using AscendC::Reg::StoreDist;

constexpr int64_t kHalfWord = 2;

// A core is never interrupted within a vector function, so one of these serves them all.
struct Function {
    const Core* core = nullptr;
    size_t step = 0;                // where its call is in the core's trace
    size_t trace_size = 0;          // after its last record
    std::vector<int64_t> ends;      // of the tensor of each record after the call
    std::vector<bool> stored;       // the half words of UB that it has stored to since its last barrier
} g_function;

std::map<const uint8_t*, View> g_lent;  // by their first byte
Site g_last_lending = Site::here();

const uint8_t* ub() { return g_core->memory[static_cast<int>(Space::kUb)]; }

// The vendor's compiler also takes a plain call of a vector function.
void enter_register_call(const char* name, Site site) {
    if (g_function.core != g_core || g_function.trace_size != g_core->trace.size()) begin_function(site);
    g_core->label = {site.file, site.line, name};
}

View tensor_at(const void* pointer, Type type) {
    const auto* address = static_cast<const uint8_t*>(pointer);
    const auto after = g_lent.upper_bound(address);
    if (after == g_lent.begin() || address < ub() || address - ub() >= std::prev(after)->second.end)
        fail("bounds", "the address is in no tensor whose GetPhyAddr was taken");
    View view = std::prev(after)->second;
    view.type = type;
    view.start = address - ub();
    return view;
}

// Joins the newest record to the function's earlier one of the same kind and tensor.
void merge_record(const View& tensor) {
    if (!g_launch->traced) return;
    std::vector<Record>& trace = g_core->trace;
    const Record last = trace.back();
    size_t at = 0;
    for (; at < g_function.ends.size(); ++at) {
        Record& run = trace[g_function.step + 1 + at];
        if (run.kind != last.kind || g_function.ends[at] != tensor.end) continue;
        const int64_t end = larger(run.start + run.span.bytes, last.start + last.span.bytes);
        run.start = smaller(run.start, last.start);
        run.span.bytes = end - run.start;
        trace.pop_back();
        --g_launch->idle_records;
        break;
    }
    if (at == g_function.ends.size()) g_function.ends.push_back(tensor.end);
    g_function.trace_size = trace.size();
}

int64_t untouched_bytes(int64_t start, int64_t bytes) {
    int64_t done = 0;
    while (done < bytes && !g_function.stored[(start + done) / kHalfWord]) done += kHalfWord;
    return done;
}

// Counts the load behind a register's first `reach` bytes.
const uint8_t* use(const Vector& vector, int64_t reach) {
    const View& source = vector.source;
    if (source.space == Space::kNone || reach == 0) return vector.bytes;
    const int64_t size = size_of(source.type);
    const int64_t bytes = vector.widening ? round_up(ceil_div(reach, vector.widening), size) : size;
    read(source, "the load of a register", {bytes}, size);
    merge_record(source);
    if (bytes > vector.ordered)
        fail("race", "a register was loaded from byte %" PRId64 " of UB after a store there; put a LocalMemBar between them",
             source.start + vector.ordered);
    if (reach == kRepeat) vector.source = {};
    return vector.bytes;
}

// The leading bytes of a register that do not come from beyond a tensor.
int64_t reach_in_tensor(const Vector& vector) {
    const View& source = vector.source;
    if (source.space == Space::kNone || vector.widening == 0) return kRepeat;
    return smaller((source.end - source.start) * vector.widening, kRepeat);
}

void assign(Vector& dst, const uint8_t* bytes) {
    std::memmove(dst.bytes, bytes, kRepeat);
    dst.source = {};
}

// The lanes outside the mask become those of `rest`, or zero.
void assign_masked(Vector& dst, uint8_t* bytes, int64_t size, const Predicate& mask, const uint8_t* rest) {
    constexpr uint8_t kZeros[kRepeat] = {};
    for (int64_t at = 0; at < kRepeat; at += size) {
        if (!mask.bits[at]) std::memcpy(bytes + at, (rest ? rest : kZeros) + at, size);
    }
    assign(dst, bytes);
}

template <typename Lane>
void compare_lanes(CMPMODE mode, Type type, Predicate& dst, const uint8_t* first, const uint8_t* second,
                   const Predicate& mask) {
    const int64_t size = size_of(type), count = kRepeat / size;
    Lane a[kMostLanes], b[kMostLanes];
    load(type, first, count, a);
    load(type, second, count, b);
    Predicate result;
    for (int64_t i = 0; i < count; ++i) result.bits[i * size] = mask.bits[i * size] && holds(mode, a[i], b[i]);
    result.reach = mask.reach;
    dst = result;
}

}  // namespace

uint64_t lend(const View& tensor, Site site) {
    enter("GetPhyAddr", site);
    check_space(tensor, "the tensor", Space::kUb);
    if (!ub()) fail("memory", "a cube core has no UB");
    const uint8_t* first = ub() + tensor.start;
    g_lent.erase(g_lent.lower_bound(first), g_lent.lower_bound(ub() + larger(tensor.end, tensor.start)));
    g_lent[first] = tensor;
    g_last_lending = site;
    return reinterpret_cast<uint64_t>(first);
}

Site last_lending() { return g_last_lending; }

void begin_function(Site site) {
    const size_t step = g_core->trace.size();
    begin("asc_vf_call", PIPE_V, site);
    if (g_core->cube) fail("memory", "a cube core has no vector unit");
    g_function.core = g_core;
    g_function.step = step;
    g_function.trace_size = g_core->trace.size();
    g_function.ends.clear();
    order_ub();
}

void end_function() { g_function.core = nullptr; }

void order_ub() { g_function.stored.assign((kUbBytes + kRepeat) / kHalfWord, false); }

Vector::Vector() { fill_junk(bytes, kRepeat); }

Predicate leading_lanes(int64_t count, int64_t size) {
    Predicate mask;
    mask.reach = static_cast<int>(smaller(count * size, kRepeat));
    for (int64_t at = 0; at < mask.reach; at += size) mask.bits[at] = true;
    return mask;
}

void fill_register(Vector& dst, Type type, const void* element) {
    const int64_t size = size_of(type);
    std::memmove(dst.bytes, element, size);
    for (int64_t done = size; done < kRepeat; done *= 2) std::memcpy(dst.bytes + done, dst.bytes, done);
    dst.source = {};
}

void load_register(Vector& dst, Type type, const void* address, LoadDist dist, Site site) {
    enter_register_call("Reg::LoadAlign", site);
    const View source = tensor_at(address, type);
    const int64_t size = size_of(type);
    const int widening = dist == LoadDist::DIST_NORM ? 1 : dist == LoadDist::DIST_UNPACK_B16 ? 2 : 0;
    check_alignment(source, "the address", widening ? kBlock : size);
    const int64_t bytes = smaller(widening ? kRepeat / widening : size, source.end - source.start);
    if (widening == 0) {
        fill_register(dst, type, address);
    } else if (widening == 1) {
        std::memcpy(dst.bytes, address, bytes);
    } else {
        std::memset(dst.bytes, 0, kRepeat);
        for (int64_t at = 0; at < bytes; at += size) std::memcpy(dst.bytes + 2 * at, ub() + source.start + at, size);
    }
    dst.source = source;
    dst.widening = widening;
    dst.ordered = dst.stored_at == address ? bytes : untouched_bytes(source.start, bytes);
}

void load_mask(Predicate& dst, const void* address, Site site) {
    enter_register_call("Reg::LoadAlign", site);
    const View source = tensor_at(address, kU8);
    const uint8_t* bits = read(source, "the mask", {kRepeat / 8});
    merge_record(source);
    for (int64_t at = 0; at < kRepeat; ++at) dst.bits[at] = bits[at / 8] >> at % 8 & 1;
    dst.reach = kRepeat;
}

void store_register(void* address, Type type, Vector& src, StoreDist dist, const Predicate& mask, Site site) {
    enter_register_call("Reg::StoreAlign", site);
    const bool first_only = dist != StoreDist::DIST_NORM && dist != StoreDist::DIST_PACK_B32;
    const int64_t size = size_of(type), step = dist == StoreDist::DIST_PACK_B32 ? 2 * size : size;
    int64_t count = first_only ? 1 : kRepeat / step;
    while (!first_only && count > 0 && !mask.bits[(count - 1) * step]) --count;
    if (count == 0) return;
    const uint8_t* lanes = use(src, count * step);
    const View tensor = tensor_at(address, type);
    uint8_t* place = write(tensor, "the store", {count * size}, first_only ? size : kBlock);
    merge_record(tensor);
    for (int64_t lane = 0; lane < count; ++lane) {
        if (!first_only && !mask.bits[lane * step]) continue;
        std::memcpy(place + lane * size, lanes + lane * step, size);
        for (int64_t at = tensor.start + lane * size; at < tensor.start + (lane + 1) * size; at += kHalfWord) {
            if (g_function.stored[at / kHalfWord] && src.stored_at != address)
                fail("race", "byte %" PRId64 " of UB is stored to twice; put a LocalMemBar between the stores", at);
            g_function.stored[at / kHalfWord] = true;
        }
    }
    src.stored_at = address;
}

void compute_register(const char* name, Op op, Type type, Vector& dst, const Vector& a, const Vector& b,
                      const Predicate& mask, bool merging, Site site) {
    enter_register_call(name, site);
    uint8_t result[kRepeat] = {};
    compute(op, type, result, use(a, mask.reach), use(b, mask.reach), kRepeat / size_of(type));
    assign_masked(dst, result, size_of(type), mask, merging ? use(dst, kRepeat) : nullptr);
}

void spread_register(Type type, Vector& dst, const Vector& src, const Predicate& mask, Site site) {
    enter_register_call("Reg::Duplicate", site);
    Vector result;
    fill_register(result, type, use(src, size_of(type)));
    assign_masked(dst, result.bytes, size_of(type), mask, nullptr);
}

void reduce_register(Op op, Type type, Vector& dst, const Vector& src, const Predicate& mask, Site site) {
    enter_register_call("Reg::Reduce", site);
    const int64_t size = size_of(type);
    const float neutral = op == Op::kAdd ? 0 : op == Op::kMax ? -INFINITY : INFINITY;
    Vector terms, rest;
    store(type, rest.bytes, 1, &neutral);
    fill_register(rest, type, rest.bytes);
    assign(terms, use(src, mask.reach));
    assign_masked(terms, terms.bytes, size, mask, rest.bytes);
    uint8_t result[kRepeat];
    std::memcpy(result, terms.bytes, kRepeat);
    fold(op, type, result, kRepeat / size);
    std::memset(result + size, 0, kRepeat - size);
    int64_t index = 0;
    while (op != Op::kAdd && index < kRepeat / size - 1 && std::memcmp(result, terms.bytes + index * size, size)) ++index;
    store(size == 2 ? kU16 : kU32, result + size, 1, &index);
    assign(dst, result);
}

void convert_register(Type to, Vector& dst, Type from, const Vector& src, AscendC::RoundMode mode,
                      const Predicate& mask, Site site) {
    enter_register_call(to == from ? "Reg::Truncate" : "Reg::Cast", site);
    const int64_t in = size_of(from), out = size_of(to), step = larger(in, out), count = kRepeat / step;
    const uint8_t* lanes = use(src, mask.reach);
    uint8_t dense[kRepeat], converted[kRepeat], result[kRepeat] = {};
    for (int64_t lane = 0; lane < count; ++lane) std::memcpy(dense + lane * in, lanes + lane * step, in);
    convert(to, converted, from, dense, count, mode);
    for (int64_t lane = 0; lane < count; ++lane) {
        if (mask.bits[lane * step]) std::memcpy(result + lane * step, converted + lane * out, out);
    }
    assign(dst, result);
}

void compare_registers(CMPMODE mode, Type type, Predicate& dst, const Vector& a, const Vector& b,
                       const Predicate& mask, Site site) {
    enter_register_call("Reg::Compare", site);
    const auto compare = is_float(type) ? compare_lanes<float> : compare_lanes<int64_t>;
    compare(mode, type, dst, use(a, mask.reach), use(b, mask.reach), mask);
}

// Its mask picks a side and switches no lane off. So lanes from beyond a tensor count only if the result's are used.
void select_register(Type type, Vector& dst, const Vector& a, const Vector& b, const Predicate& mask, Site site) {
    enter_register_call("Reg::Select", site);
    const Vector shorter = reach_in_tensor(a) < reach_in_tensor(b) ? a : b;
    const auto side = [&](const Vector& x) { return use(x, smaller(reach_in_tensor(x), mask.reach)); };
    uint8_t result[kRepeat];
    std::memcpy(result, side(a), kRepeat);
    assign_masked(dst, result, size_of(type), mask, side(b));
    if (reach_in_tensor(shorter) >= mask.reach) return;
    dst.source = shorter.source;
    dst.widening = shorter.widening;
    dst.ordered = shorter.ordered;
}

void combine_masks(Op op, Predicate& dst, const Predicate& a, const Predicate& b, const Predicate& mask) {
    for (int64_t at = 0; at < kRepeat; ++at) {
        const bool x = a.bits[at], y = b.bits[at];
        dst.bits[at] = mask.bits[at] && (op == Op::kAnd ? x && y : op == Op::kOr ? x || y : !x);
    }
    dst.reach = mask.reach;
}

}  // namespace ascforge

#endif

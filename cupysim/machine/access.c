// Loads, stores and atomics: their checks, and the traffic counters.
#include "machine.h"

static const char* const SPACE_NAMES[] = {"global", "shared", "local", "parameter"};

void check_global(Warp* w, u32 lane, u64 address, u32 width, Access access) {
  Allocation* a = find_allocation(address);
  const char* problem = NULL;
  if (!a || address + width > a->start + a->size) {
    problem = describe_stray(a ? a->start + a->size : address);
  } else if (a->device != launch.record.device) {
    problem = "the memory belongs to another device";
  } else if (access & READ && !is_written(a, address, width)) {
    problem = "nothing has written this memory";
  }
  if (problem)
    fault(w, lane, "global %s of %u bytes at %p: %s", verb(access), width, (void*)address, problem);
  if (access & WRITE) mark_written(a, address, width);
}

// Most requests stay within one allocation, and need no look-up per lane.
static void check_request(Warp* w, Lanes lanes, const u64 address[LANES], u32 width, Access access) {
  Allocation* a = find_allocation(address[__builtin_ctz(lanes)]);
  if (a && a->device == launch.record.device && a->size >= width) {
    Row outside;
    u64 start = a->start, last = a->size - width;
    EVERY_LANE(l) outside[l] = address[l] - start > last;
    if (!(nonzero_lanes(outside) & lanes) && (!a->unwritten || access == WRITE)) {
      if (a->unwritten)
        EACH_LANE(l, lanes) mark_written(a, address[l], width);
      return;
    }
  }
  EACH_LANE(l, lanes) check_global(w, l, address[l], width, access);
}

static void count_traffic(u64 bytes, u64 sectors, Access access) {
  launch.record.requests++;
  launch.record.sectors += sectors;
  if (access & READ) launch.record.bytes_read += bytes;
  if (access & WRITE) launch.record.bytes_written += bytes;
}

// Accesses are aligned and at most a sector wide, so two either coincide or are disjoint.
void count_request(Lanes lanes, const u64 address[LANES], u32 width, Access access) {
  u64 sorted[LANES], distinct = 0, sectors = 0;
  u32 count = 0;
  EACH_LANE(l, lanes) {
    u32 i = count++;
    for (; i && sorted[i - 1] > address[l]; i--) sorted[i] = sorted[i - 1];
    sorted[i] = address[l];
  }
  for (u32 i = 0; i < count; i++) {
    distinct += !i || sorted[i] != sorted[i - 1];
    sectors += !i || sorted[i] / 32 != sorted[i - 1] / 32;
  }
  count_traffic(distinct * width, sectors, access);
}

static void locate_in(Warp* w, Space space, Lanes lanes, const u64 address[LANES], u32 width, Access access,
                      u8* host[LANES]) {
  const Kernel* kernel = launch.kernel;
  if (space == GLOBAL || space == CONST) {
    check_request(w, lanes, address, width, access);
    if (state.tracing && space == GLOBAL) count_request(lanes, address, width, access);
    EVERY_LANE(l) host[l] = lanes >> l & 1 ? (u8*)address[l] : host[l];
  } else if (space == SHARED) {
    locate_shared(w, lanes, address, width, access, host);
  } else {
    EACH_LANE(l, lanes) {
      u64 at = (u32)address[l], end = at + width;
      bool inside = space == LOCAL
                        ? end <= kernel->local_bytes && kernel->local_map[at] && kernel->local_map[end - 1]
                        : end <= kernel->parameter_bytes && access == READ;
      if (!inside) fault(w, l, "%s %s of %u bytes out of bounds", SPACE_NAMES[space], verb(access), width);
      host[l] = (space == LOCAL ? w->local + (size_t)l * kernel->local_bytes : launch.parameters) + at;
    }
  }
}

// Checks and counts one access by each of `lanes`, and finds where in the host's memory it goes.
void locate(Warp* w, Space space, Lanes lanes, const u32* base, s64 offset, u32 width, Access access,
            u8* host[LANES]) {
  u64 address[LANES], valid_bits = space >= SHARED && space <= PARAM ? UINT32_MAX : UINT64_MAX;
  Row misaligned;
  EVERY_LANE(l) {
    address[l] = (read_wide(base, l) + offset) & valid_bits;
    misaligned[l] = address[l] & (width - 1);
  }
  EACH_LANE(l, lanes & nonzero_lanes(misaligned))
    fault(w, l, "misaligned %s of %u bytes at %p", verb(access), width, (void*)address[l]);
  if (space != GENERIC) return locate_in(w, space, lanes, address, width, access, host);

  for (Space window = SHARED; window <= PARAM; window++) {
    Row within;
    EVERY_LANE(l) within[l] = address[l] >> WINDOW_SHIFT == window;
    Lanes those = lanes & nonzero_lanes(within);
    if (those) locate_in(w, window, those, address, width, access, host);
    lanes &= ~those;
  }
  if (lanes) locate_in(w, GLOBAL, lanes, address, width, access, host);
}

// The common case, a whole warp on consecutive global addresses, is checked as one range.
// Returns NULL for any other, and for any fault, which `locate` then reports.
static u8* locate_dense(Warp* w, const Instruction* in, u32 width, Access access) {
  if (w->on != ALL_LANES || (in->space != GLOBAL && in->space != GENERIC)) return NULL;
  const u32* base = OPERAND(0);
  Row apart;
  EVERY_LANE(l) apart[l] = (base[l] ^ (base[0] + l * width)) | (base[LANES + l] ^ base[LANES]);
  u64 start = read_wide(base, 0) + in->immediate, size = LANES * width;
  if (nonzero_lanes(apart) || base[LANES - 1] < base[0] || start & (width - 1)) return NULL;

  Allocation* a = find_allocation(start);
  if (!a || start + size > a->start + a->size || a->device != launch.record.device) return NULL;
  if (a->unwritten && access == READ && !is_written(a, start, size)) return NULL;
  if (a->unwritten && access == WRITE) mark_written(a, start, size);
  if (state.tracing) count_traffic(size, (start + size - 1) / 32 - start / 32 + 1, access);
  return (u8*)start;
}

// Operands of ld and st: the address, then `count` rows. Constant counts let the loops unroll and vectorise.
#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (u32 i = 0; i < count; i++)
#define TRANSFER(name, T, access, move)                                                        \
  INLINE void name##_##T(Warp* w, const Instruction* in, u32 count) {                          \
    u32* rows[8];                                                                              \
    u8* host[LANES];                                                                           \
    UNROLLED(i, count) rows[i] = OPERAND(1 + i);                                               \
    T* dense = (T*)locate_dense(w, in, count * sizeof(T), access);                             \
    if (dense) {                                                                               \
      EVERY_LANE(l) UNROLLED(i, count) move(rows[i][l], dense[(size_t)l * count + i]);         \
    } else {                                                                                   \
      locate(w, in->space, w->on, OPERAND(0), in->immediate, count * sizeof(T), access, host); \
      EACH_LANE(l, w->on) UNROLLED(i, count) move(rows[i][l], ((T*)host[l])[i]);               \
    }                                                                                          \
  }                                                                                            \
  INSTRUCTION(name##_##T, VARIADIC) {                                                          \
    switch (in->count) {                                                                       \
      case 1: return name##_##T(w, in, 1);                                                     \
      case 2: return name##_##T(w, in, 2);                                                     \
      case 4: return name##_##T(w, in, 4);                                                     \
      case 8: return name##_##T(w, in, 8);                                                     \
    }                                                                                          \
  }
#define TO_REGISTER(value, memory) value = memory
#define TO_MEMORY(value, memory) memory = value
#define STORE(T) TRANSFER(st, T, WRITE, TO_MEMORY)
// A kernel's parameter at a fixed offset is the same for every lane, and lower.py has checked its bounds.
#define LOAD(T)                                                                        \
  TRANSFER(ld, T, READ, TO_REGISTER)                                                   \
  INSTRUCTION(ld_parameter_##T, VARIADIC) {                                            \
    for (u32 i = 0; i < in->count; i++) {                                              \
      u32 value = ((T*)(launch.parameters + in->immediate))[i], *row = OPERAND(1 + i); \
      EVERY_LANE(l) write_lane(w, row, l, value);                                      \
    }                                                                                  \
  }

LOAD(u8)
LOAD(s8)
LOAD(u16)
LOAD(s16)
LOAD(u32)
STORE(u8)
STORE(u16)
STORE(u32)

// Operands: the address, the old value's destination, `b` and `c`. `a` is the value in memory.
#define ATOMIC_UPDATE(name, T, ...)                                                  \
  INSTRUCTION(atom_##name##_##T, VARIADIC) {                                         \
    u8* host[LANES];                                                                 \
    locate(w, in->space, w->on, OPERAND(0), in->immediate, sizeof(T), ATOMIC, host); \
    EACH_LANE(l, w->on) {                                                            \
      u64 old = 0, bits[] = {read_wide(OPERAND(2), l), read_wide(OPERAND(3), l)};    \
      T a = *(T*)host[l], b = *(T*)&bits[0], c = *(T*)&bits[1];                      \
      memcpy(&old, &a, sizeof a);                                                    \
      *(T*)host[l] = __VA_ARGS__;                                                    \
      OPERAND(1)[l] = old;                                                           \
      if (sizeof(T) == 8) w->rows[in->operand[1] + 1][l] = old >> 32;                \
    }                                                                                \
  }
#define ATOMIC_UNSIGNED(name, ...)      \
  ATOMIC_UPDATE(name, u32, __VA_ARGS__) \
  ATOMIC_UPDATE(name, u64, __VA_ARGS__)
#define ATOMIC_INTEGER(name, ...)       \
  ATOMIC_UNSIGNED(name, __VA_ARGS__)                       \
  ATOMIC_UPDATE(name, s32, __VA_ARGS__) \
  ATOMIC_UPDATE(name, s64, __VA_ARGS__)

INLINE f32 flushed(f32 x) { return as_f32(flush(as_u32(x), 1u << 31)); }

static u16 add_halves(const Instruction* in, u16 a, u16 b) {
  Row bits = {a, b};
  f32 values[LANES];
  widen(in, in->type, bits, 0, values);
  values[0] += values[1];
  narrow(in, values, 0, bits);
  return bits[0];
}

typedef u16 f16, bf16;
typedef u32 f16x2, bf16x2;

ATOMIC_INTEGER(add, a + b)
ATOMIC_INTEGER(min, MIN(a, b))
ATOMIC_INTEGER(max, MAX(a, b))
ATOMIC_UNSIGNED(and, a & b)
ATOMIC_UNSIGNED(or, a | b)
ATOMIC_UNSIGNED(xor, a ^ b)
ATOMIC_UNSIGNED(exch, b)
ATOMIC_UNSIGNED(cas, a == b ? c : a)
ATOMIC_UPDATE(cas, u16, a == b ? c : a)
ATOMIC_UPDATE(inc, u32, a >= b ? 0 : a + 1)
ATOMIC_UPDATE(dec, u32, a == 0 || a > b ? b : a - 1)
ATOMIC_UPDATE(add, f32, in->space == SHARED ? a + b : flushed(flushed(a) + flushed(b)))
ATOMIC_UPDATE(add, f64, a + b)
ATOMIC_UPDATE(add, f16, add_halves(in, a, b))
ATOMIC_UPDATE(add, bf16, add_halves(in, a, b))
ATOMIC_UPDATE(add, f16x2, add_halves(in, a, b) | add_halves(in, a >> 16, b >> 16) << 16)
ATOMIC_UPDATE(add, bf16x2, add_halves(in, a, b) | add_halves(in, a >> 16, b >> 16) << 16)

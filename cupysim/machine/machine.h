// The simulated card: an interpreter that runs one PTX instruction for the 32 lanes of a warp at a time.
//
// Every entry point is called with Python's interpreter lock held, which is all the locking there is.
// native.py mirrors the structures and enumerations that Python fills in.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef float f32;
typedef double f64;

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { LANES = 32, MAX_THREADS = 1024, MAX_PARAMETER_BYTES = 4096, POISON = 0xff };

// A register is one row, or two adjacent rows (low words, then high words) if it has 64 bits. Bits above
// a narrow register's width are junk, so every reader truncates.
typedef u32 Row[LANES];
typedef u32 Lanes;  // one bit per lane
#define ALL_LANES 0xffffffffu
#define EVERY_LANE(l) _Pragma("omp simd") for (u32 l = 0; l < LANES; l++)
#define EACH_LANE(l, lanes) \
  for (u32 rest_##l = (lanes), l; rest_##l && (l = __builtin_ctz(rest_##l), 1); rest_##l &= rest_##l - 1)

typedef enum { U8, U16, U32, U64, S8, S16, S32, S64, F16, BF16, F32, F64 } Type;
typedef enum { NEAREST, TO_ZERO, DOWN, UP } Rounding;
// The top bits of a generic address name its space; a global address is the host's own.
typedef enum { GLOBAL, SHARED, LOCAL, PARAM, CONST, GENERIC } Space;
enum { WINDOW_SHIFT = 60 };
enum { DYNAMIC_SHARED_START = 96 << 10 };  // past the static variables and the gaps between them
enum { FTZ = 1, SAT = 2, RELU = 4, SATFINITE = 8, INTEGRAL = 16, PAIR = 32, TRANS = 64, GUARD_NEGATED = 128 };
typedef enum { READ = 1, WRITE = 2, ATOMIC = READ | WRITE, ASYNC_WRITE = 4 | WRITE } Access;

typedef struct Warp Warp;
typedef struct Instruction Instruction;
typedef void Handler(Warp* w, const Instruction* in);

struct Instruction {
  Handler* run;
  s64 immediate;  // address offset, branch target or the value of "true"
  u32 guard;      // row of the guarding predicate; 0 for none
  u8 flags, rounding, space;
  u8 type, source_type;
  u8 count;     // of rows that a load or store moves, or of bytes that cp.async does
  u8 outcomes;  // of a comparison, those that count as true
  u32 line;
  u32 operand[14];  // rows, destinations first
};

// Python finds `add.f32` by looking up the symbol `ptx_add_f32`.
typedef struct {
  Handler* run;
  int operands;
} Opcode;
enum { VARIADIC = -1 };
#define ALIAS(name, target, operands) EXPORT const Opcode ptx_##name = {run_##target, operands};
#define INSTRUCTION(name, operands) \
  static Handler run_##name;        \
  ALIAS(name, name, operands)       \
  static void run_##name(Warp* w, const Instruction* in)
#define OPERAND(i) (w->rows[in->operand[i]])

typedef struct {
  u64 value, row;
} Constant;

typedef struct {
  u32 start, size;
} Extent;

typedef struct {
  const char *name, *source;
  const Instruction* code;
  const Constant* constants;
  const Extent* parameters;
  const u8 *shared_map, *local_map;  // nonzero for each byte that belongs to a variable
  u32 name_index, device, rows, constant_count, parameter_count, parameter_bytes;
  u32 static_shared_bytes, shared_map_bytes, dynamic_shared_limit, local_bytes;
  u32 shared_granule;  // the narrowest access that can reach shared memory
  u32 trusted;         // may exit ahead of a barrier, and has only its bounds checked in shared memory
  u32 has_barrier, max_threads, required_block[3];
} Kernel;

// One entry of a trace.
typedef struct {
  u64 name_index, grid[3], block[3], device, stream, shared_bytes;
  u64 bytes_read, bytes_written, requests, sectors, bank_conflicts, flops;
} Record;

typedef struct {
  u64 tracing, skipping, reversed, perturbed;  // switches
  u64 capacity, bytes_in_use, peak_bytes;      // device memory
} State;
EXPORT extern State state;

typedef struct {
  u32 lane, group, address, size;
  u8 data[16];
} AsyncCopy;

struct Warp {
  _Alignas(64) Row enabled;  // `on`, spread to all ones or all zeros per lane
  Row* rows;
  u8* local;
  u32 index;
  Lanes present;     // the lanes that exist
  Lanes active;      // those at `pc`
  Lanes on;          // those of them that the current instruction's guard lets through
  Lanes ready;       // parked, free to run
  Lanes waiting;     // parked at a warp-wide instruction until its other members arrive
  Lanes at_barrier;  // parked at a block-wide barrier
  u32 pc, stop;      // the active lanes run while pc < stop
  u32 parked_pc[LANES];
  u64 synced_at, partly_synced_at;   // times of the last sync of the whole warp, and of part of it
  u64 lane_synced_at[LANES][LANES];  // [a][b]: what lane b did before this time, lane a has seen
  AsyncCopy* copies;
  u32 copy_count, copy_capacity, committed_groups[LANES];
};

typedef struct {
  const Kernel* kernel;
  Record record;
  u32 block_index[3], thread_index[3][MAX_THREADS], dynamic_shared_bytes;
  u64 now, block_started_at, barrier_at;  // a logical clock that ticks at each block, barrier and warp sync
  _Alignas(16) u8 parameters[MAX_PARAMETER_BYTES];
} Launch;
extern Launch launch;

// schedule.c
const char* run_grid(void);  // the fault's message, or NULL
_Noreturn void fault(const Warp* w, u32 lane, const char* format, ...) __attribute__((format(printf, 3, 4)));
bool gather_members(Warp* w, const u32* members);
void* grow(void* buffer, size_t* capacity, size_t bytes);

// heap.c
typedef struct {
  u64 start, size, unwritten;
  u64* written;  // a bit per byte, kept only while the allocation is partly written
  void* block;   // what to give back to the host; NULL for memory that is someone else's
  u32 device, references;
} Allocation;
Allocation* find_allocation(u64 address);
const char* describe_stray(u64 address);
bool is_written(const Allocation* allocation, u64 address, u64 size);
void mark_written(Allocation* allocation, u64 address, u64 size);
u64 allocate(u64 size, u32 device);
EXPORT bool release(u64 address);

// access.c
void locate(Warp* w, Space space, Lanes lanes, const u32* base, s64 offset, u32 width, Access access,
            u8* host[LANES]);
void check_global(Warp* w, u32 lane, u64 address, u32 width, Access access);
void count_request(Lanes lanes, const u64 address[LANES], u32 width, Access access);

// shared.c
void prepare_shared(void);
void locate_shared(Warp* w, Lanes lanes, const u64 address[LANES], u32 width, Access access, u8* host[LANES]);

// convert.c
void widen(const Instruction* in, Type type, const u32* row, u32 half, f32* values);
void narrow(const Instruction* in, const f32* values, u32 half, u32* row);

#define BIT_CAST(From, To)    \
  INLINE To as_##To(From x) { \
    To y;                     \
    memcpy(&y, &x, sizeof y); \
    return y;                 \
  }
BIT_CAST(u32, f32)
BIT_CAST(f32, u32)
BIT_CAST(u64, f64)
BIT_CAST(f64, u64)

INLINE const char* verb(Access access) {
  return access == READ ? "read" : access == ATOMIC ? "atomic" : "write";
}

INLINE u64 read_wide(const u32* row, u32 l) { return row[l] | (u64)row[LANES + l] << 32; }

INLINE void write_lane(const Warp* w, u32* row, u32 l, u32 value) {
  row[l] = (value & w->enabled[l]) | (row[l] & ~w->enabled[l]);
}

INLINE void write_wide(const Warp* w, u32* row, u32 l, u64 value) {
  write_lane(w, row, l, value);
  write_lane(w, row + LANES, l, value >> 32);
}

INLINE Lanes nonzero_lanes(const u32* row) {
  Lanes lanes = 0;
  for (u32 l = 0; l < LANES; l++) lanes |= (u32)(row[l] != 0) << l;
  return lanes;
}

// The bits of a subnormal float32 that survive: only its sign under .ftz.
INLINE u32 subnormal_mask(const Instruction* in) { return in->flags & FTZ ? 0x80000000u : ~0u; }
INLINE u32 flush(u32 bits, u32 mask) { return bits & 0x7f800000 ? bits : bits & mask; }
INLINE u32 canonical(f32 x) { return x != x ? 0x7fffffff : as_u32(x); }

// Rounding to odd keeps enough of what was lost for a second rounding, to 16 bits, to be correct.
INLINE f32 round_to_odd(f64 x) {
  f32 near = x;
  return near == x || x != x ? near : as_f32((as_u32(near) - (fabs(near) > fabs(x))) | 1);
}

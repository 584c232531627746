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
enum { WARPS = MAX_THREADS / LANES, MBARRIERS = 64, NO_MBARRIER = 0xff };
enum { UNIT = 16 };  // bytes, in which bulk copies and wgmma reach shared memory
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
  const u32* row_lists;              // operands that are too many for an Instruction
  u32 name_index, device, rows, constant_count, parameter_count, parameter_bytes;
  u32 static_shared_bytes, shared_map_bytes, dynamic_shared_limit, local_bytes;
  u32 shared_granule;  // the narrowest access that can reach shared memory
  u32 trusted;         // may exit ahead of a barrier, and has only its bounds checked in shared memory
  u32 asynchronous;    // has mbarriers, named barriers, bulk copies or wgmma
  u32 dynamic_shared_start, entry_registers;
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
  u32 lane, group, address, size, mbarrier;
  u8 data[16];
} AsyncCopy;

// What a thread has seen of one warp. Each time means all that the warp did before it.
typedef struct {
  u64 all, some;  // the accesses of all its lanes, and of `lanes`
  Lanes lanes;
  u64 fenced;      // its writes that a proxy fence has covered
  u64 multiplied;  // its wgmmas that are complete
} Seen;

typedef struct {
  Seen warps[WARPS];
  u64 landed[MBARRIERS];  // the copies that report to each mbarrier and started before this time
} Clock;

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

  // The rest is for asynchronous kernels.
  Lanes polling;           // parked after a wait that failed, until the other warps have had a turn
  Lanes at_named_barrier;  // parked at a barrier with a thread count
  const char* wait_format;
  u32 wait_figures[6], wait_pc;  // what they wait for
  Lanes informed;                // those that have seen more than the others
  Clock seen, seen_by_informed;
  u64 registers_fenced_at, multiplied_at, committed_at[8];  // wgmma's last fence, product and groups
  u64 group_trace;  // a hash of the instructions that its whole warpgroup must run
  u32 multiplied_pc, group_pc, registers;
};
extern Warp warps[WARPS];

typedef struct {
  const Kernel* kernel;
  Record record;
  u32 block_index[3], thread_index[3][MAX_THREADS], dynamic_shared_bytes;
  u64 now, block_started_at, barrier_at;  // a logical clock that ticks at each block, barrier and warp sync
  u64 events;                             // counts what could end a warp's wait
  u32 warp_count, mbarrier_count;
  _Alignas(16) u8 parameters[MAX_PARAMETER_BYTES];
} Launch;
extern Launch launch;

// schedule.c
const char* run_grid(void);  // the fault's message, or NULL
_Noreturn void fault(const Warp* w, u32 lane, const char* format, ...) __attribute__((format(printf, 3, 4)));
bool gather_members(Warp* w, const u32* members);
bool gather_whole_warp(Warp* w);
void park(Warp* w, Lanes lanes, u32 pc, Lanes* set);
void* grow(void* buffer, size_t* capacity, size_t bytes);
void* grow_zeroed(void* buffer, size_t* capacity, size_t bytes);

// Notes what a warp waits for, in case that is a deadlock.
#define set_wait(w, format, ...) \
  ((w)->wait_format = format, (w)->wait_pc = (w)->pc, memcpy((w)->wait_figures, (u32[6]){__VA_ARGS__}, 24))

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
u8* shared_bytes_at(Warp* w, u32 lane, u32 address, u32 width, Access access);
void check_against_threads(Warp* w, u32 lane, u32 address, Access access, bool copied);
void assign_copies(Warp* w, Lanes lanes, u32 mbarrier);
void land_assigned_copies(u32 mbarrier);

// order.c
void merge_clock(Clock* into, const Clock* from);
void publish(Warp* w, Lanes lanes, Clock* barrier);
void learn(Warp* w, Lanes lanes, const Clock* barrier);
void share_within_warp(Warp* w, Lanes lanes);
void share_within_block(void);

INLINE const Clock* clock_of(const Warp* w, u32 lane) {
  return w->informed >> lane & 1 ? &w->seen_by_informed : &w->seen;
}

// async_proxy.c
void prepare_async_proxy(u32 bytes);
bool check_ordinary_access(Warp* w, u32 lane, u32 address, Access access);  // whether a bulk copy wrote there
u8* write_by_copy(Warp* w, u32 lane, u32 address, u32 mbarrier);
const u8* read_by_wgmma(Warp* w, u32 address);

// The units of a line change places by the bits of the address from 128 up.
INLINE u32 swizzled(u32 address, u32 swizzle_bytes) {
  return address ^ (address >> 3 & (swizzle_bytes - UNIT));
}

// mbarrier.c
u32 report_bulk_copy(Warp* w, const Instruction* in, u32 operand, u32 lane, u32 bytes);  // gives its index
bool land_awaited_copies(void);
void finish_mbarriers(void);

// named_barrier.c
void reset_named_barriers(void);
void finish_named_barriers(void);

// warpgroup.c
void reset_warpgroups(void);
bool gather_warpgroup(Warp* w);
void finish_warpgroup(Warp* w);

// wgmma.c
void prepare_wgmma(void);
void finish_wgmma(Warp* w);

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

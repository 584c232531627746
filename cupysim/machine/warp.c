// Instructions in which the lanes of a warp exchange values. None of them orders memory accesses.
#include "machine.h"

static void write_row(Warp* w, u32* row, const u32* values) {
  EVERY_LANE(l) write_lane(w, row, l, values[l]);
}

// Operands: result, whether the source was in range, value, `b`, clamp and segment mask, members.
// What comes from a lane that is not taking part is undefined on a card, and poison here.
#define SHUFFLE(mode, source_lane, in_range)                                             \
  INSTRUCTION(shfl_sync_##mode##_u32, 6) {                                               \
    const u32 *a = OPERAND(2), *rb = OPERAND(3), *c = OPERAND(4), *members = OPERAND(5); \
    if (!gather_members(w, members)) return;                                             \
    Row from, valid, result;                                                             \
    EVERY_LANE(l) {                                                                      \
      s32 lane = l, b = rb[l] & 31, segment = c[l] >> 8 & 31;                            \
      s32 limit = (lane & segment) | (c[l] & 31 & ~segment), source = source_lane;       \
      valid[l] = in_range;                                                               \
      from[l] = in_range ? source : lane;                                                \
    }                                                                                    \
    Lanes on = w->on;                                                                    \
    EVERY_LANE(l) result[l] = a[from[l]] | (((members[l] & on) >> from[l] & 1) - 1);     \
    write_row(w, OPERAND(0), result);                                                    \
    write_row(w, OPERAND(1), valid);                                                     \
  }

SHUFFLE(up, lane - b, source >= limit)
SHUFFLE(down, lane + b, source <= limit)
SHUFFLE(bfly, lane ^ b, source <= limit)
SHUFFLE(idx, (lane & segment) | (b & ~segment), source <= limit)

#define VOTE(name, ...)                                         \
  INSTRUCTION(vote_sync_##name, 3) {                            \
    const u32* members = OPERAND(2);                            \
    if (!gather_members(w, members)) return;                    \
    Lanes on = w->on, all_ayes = nonzero_lanes(OPERAND(1));     \
    u32* d = OPERAND(0);                                        \
    EVERY_LANE(l) {                                             \
      Lanes voters = members[l] & on, ayes = all_ayes & voters; \
      write_lane(w, d, l, __VA_ARGS__);                         \
    }                                                           \
  }

VOTE(all_pred, ayes == voters)
VOTE(any_pred, ayes != 0)
VOTE(uni_pred, ayes == 0 || ayes == voters)
VOTE(ballot_u32, ayes)

// Operands: the leader's lane, whether this is the leader, members.
INSTRUCTION(elect_sync, 3) {
  if (!gather_members(w, OPERAND(2))) return;
  EACH_LANE(l, w->on) {
    u32 leader = __builtin_ctz(OPERAND(2)[l] & w->on);
    OPERAND(0)[l] = leader;
    OPERAND(1)[l] = l == leader;
  }
}

INSTRUCTION(activemask_u32, 1) {
  EVERY_LANE(l) write_lane(w, OPERAND(0), l, w->on);
}

// Operands: result, whether all members agree, value, members.
#define MATCH(name, T, ...)                                                                                  \
  INSTRUCTION(match_##name##_sync_##T, 4) {                                                                  \
    if (!gather_members(w, OPERAND(3))) return;                                                              \
    Row result, agreed;                                                                                      \
    EACH_LANE(l, w->on) {                                                                                    \
      Lanes members = OPERAND(3)[l] & w->on, equal = 0;                                                      \
      EACH_LANE(m, members) equal |= (u32)((T)read_wide(OPERAND(2), m) == (T)read_wide(OPERAND(2), l)) << m; \
      agreed[l] = equal == members;                                                                          \
      result[l] = __VA_ARGS__;                                                                               \
    }                                                                                                        \
    write_row(w, OPERAND(0), result);                                                                        \
    write_row(w, OPERAND(1), agreed);                                                                        \
  }

MATCH(any, u32, equal)
MATCH(any, u64, equal)
MATCH(all, u32, agreed[l] ? members : 0)
MATCH(all, u64, agreed[l] ? members : 0)

#define REDUX(name, T, ...)                                 \
  INSTRUCTION(redux_sync_##name##_##T, 3) {                 \
    if (!gather_members(w, OPERAND(2))) return;             \
    for (Lanes rest = w->on, group; rest; rest &= ~group) { \
      u32 first = __builtin_ctz(rest);                      \
      group = OPERAND(2)[first] & rest;                     \
      T a = OPERAND(1)[first];                              \
      EACH_LANE(l, group & ~(1u << first)) {                \
        T b = OPERAND(1)[l];                                \
        a = __VA_ARGS__;                                    \
      }                                                     \
      EACH_LANE(l, group) OPERAND(0)[l] = a;                \
    }                                                       \
  }

REDUX(add, u32, a + b)
REDUX(add, s32, a + b)
REDUX(min, u32, MIN(a, b))
REDUX(min, s32, MIN(a, b))
REDUX(max, u32, MAX(a, b))
REDUX(max, s32, MAX(a, b))
REDUX(and, u32, a & b)
REDUX(or, u32, a | b)
REDUX(xor, u32, a ^ b)

// In an 8 x 8 matrix of 16-bit values, lane l holds row l / 4, columns 2 (l % 4) and 2 (l % 4) + 1.

// Operands: the address, then `count` matrices. Lanes 8 i to 8 i + 7 point at the rows of matrix i.
static bool locate_matrices(Warp* w, const Instruction* in, Access access, u8* rows[LANES]) {
  if (!gather_whole_warp(w)) return false;
  Lanes pointing = ALL_LANES >> (LANES - 8 * in->count);
  if (in->space == GENERIC)
    EACH_LANE(l, pointing) {
      if (read_wide(OPERAND(0), l) >> WINDOW_SHIFT != SHARED)
        fault(w, l, "%smatrix outside shared memory", access == READ ? "ld" : "st");
    }
  locate(w, SHARED, pointing, OPERAND(0), in->immediate, 16, access, rows);
  return true;
}

INSTRUCTION(stmatrix, VARIADIC) {
  u8* rows[LANES];
  if (!locate_matrices(w, in, WRITE, rows)) return;
  for (u32 i = 0; i < in->count; i++) {
    const u16* items = (const u16*)OPERAND(1 + i);
    for (u32 row = 0; row < 8; row++)
      for (u32 column = 0; column < 8; column++)
        ((u16*)rows[8 * i + row])[column] = items[in->flags & TRANS ? 8 * column + row : 8 * row + column];
  }
}

INSTRUCTION(ldmatrix, VARIADIC) {
  u8* rows[LANES];
  if (!locate_matrices(w, in, READ, rows)) return;
  for (u32 i = 0; i < in->count; i++) {
    u16 matrix[8][8];
    u32* d = OPERAND(1 + i);
    for (u32 row = 0; row < 8; row++) memcpy(matrix[row], rows[8 * i + row], 16);
    if (in->flags & TRANS) {
      for (u32 l = 0; l < LANES; l++)
        d[l] = matrix[l % 4 * 2][l / 4] | (u32)matrix[l % 4 * 2 + 1][l / 4] << 16;
    } else {
      memcpy(d, matrix, sizeof matrix);
    }
  }
}

// D (16 x 8) = A (16 x 16) B (16 x 8) + C. Operands: four rows of D, four of A, two of B, four of C.
// A's matrices are its top left, bottom left, top right and bottom right; B's are the transposes of its
// top and bottom. C and D hold a float32 per row: the even and odd columns of the top, then of the bottom.
INSTRUCTION(mma_m16n8k16, 14) {
  if (!gather_whole_warp(w)) return;
  f32 a[4][2][LANES], b[2][2][LANES], a_by_k[16][16], product[8][16];
  for (u32 half = 0; half < 2; half++) {
    for (u32 i = 0; i < 4; i++) widen(in, in->type, OPERAND(4 + i), half, a[i][half]);
    for (u32 i = 0; i < 2; i++) widen(in, in->type, OPERAND(8 + i), half, b[i][half]);
  }
#pragma GCC unroll 16
  for (u32 k = 0; k < 16; k++)
#pragma GCC unroll 16
    for (u32 m = 0; m < 16; m++) a_by_k[k][m] = a[k / 8 * 2 + m / 8][k % 2][m % 8 * 4 + k % 8 / 2];
  for (u32 n = 0; n < 8; n++) {
#pragma omp simd
    for (u32 m = 0; m < 16; m++) {
      f32 sum = 0;
#pragma GCC unroll 16
      for (u32 k = 0; k < 16; k++) sum += a_by_k[k][m] * b[k / 8][k % 2][n * 4 + k % 8 / 2];
      product[n][m] = sum;
    }
  }
  Row d[4];
  for (u32 i = 0; i < 4; i++) {
    const u32* c = OPERAND(10 + i);
    EVERY_LANE(l) d[i][l] = canonical(as_f32(c[l]) + product[l % 4 * 2 + i % 2][i / 2 * 8 + l / 4]);
  }
  for (u32 i = 0; i < 4; i++) memcpy(OPERAND(i), d[i], sizeof(Row));
  launch.record.flops += 2 * 16 * 8 * 16;
}

// cp.async.bulk and cp.async.bulk.tensor, from global to shared memory.
//
// The bytes move at once, but no thread may touch them before it has seen the mbarrier's phase end.
#include "machine.h"

enum { TENSOR_MAP_MAGIC = 0x70616d74 };

// What tensor_map.py encodes. A real one is opaque.
typedef struct {
  u32 magic, rank, item_bytes, swizzle_bytes;
  u64 address, sizes[5], strides[5];
  u32 box[5];
} TensorMap;

static const u8* read_global(Warp* w, u32 lane, u64 address, u32 bytes) {
  check_global(w, lane, address, bytes, READ);
  launch.record.bytes_read += bytes;
  launch.record.sectors += (address + bytes - 1) / 32 - address / 32 + 1;
  return (const u8*)address;
}

// Operands: the mbarrier, the target, the source, and bytes.
INSTRUCTION(cp_async_bulk, 4) {
  EACH_LANE(l, w->on) {
    u32 target = OPERAND(1)[l], bytes = OPERAND(3)[l];
    u64 source = read_wide(OPERAND(2), l);
    if (!bytes || (target | source | bytes) % UNIT)
      fault(w, l, "misaligned bulk copy of %u bytes from %p to %#x: all three must be multiples of 16", bytes,
            (void*)source, target);
    u32 mbarrier = report_bulk_copy(w, in, 0, l, bytes);
    const u8* data = read_global(w, l, source, bytes);
    for (u32 i = 0; i < bytes; i += UNIT) memcpy(write_by_copy(w, l, target + i, mbarrier), data + i, UNIT);
    launch.record.requests++;
  }
}

static TensorMap read_map(Warp* w, u32 lane, const u32* address) {
  union {
    TensorMap map;
    u8 halves[2][64];
  } read;
  u8* host[LANES];
  for (u32 i = 0; i < 2; i++) {
    locate(w, GENERIC, 1u << lane, address, 64 * i, 64, READ, host);
    memcpy(read.halves[i], host[lane], 64);
  }
  if (read.map.magic != TENSOR_MAP_MAGIC) fault(w, lane, "this is no tensor map from cuTensorMapEncodeTiled");
  return read.map;
}

// One line of a box, with zeros where it lies outside the tensor.
static void read_line(Warp* w, u32 lane, const TensorMap* map, const s32* corner, u32 line, u8* data) {
  memset(data, 0, map->box[0] * map->item_bytes);
  u64 address = map->address;
  for (u32 axis = 1; axis < map->rank; line /= map->box[axis++]) {
    s64 index = (s64)corner[axis] + line % map->box[axis];
    if (index < 0 || index >= (s64)map->sizes[axis]) return;
    address += index * map->strides[axis];
  }
  s64 first = MAX(corner[0], 0), end = MIN((s64)corner[0] + map->box[0], (s64)map->sizes[0]);
  if (first >= end) return;
  u32 bytes = (end - first) * map->item_bytes;
  memcpy(data + (first - corner[0]) * map->item_bytes,
         read_global(w, lane, address + first * map->item_bytes, bytes), bytes);
}

// Operands: the mbarrier, the target, the tensor map, and `count` coordinates, innermost first.
INSTRUCTION(cp_async_bulk_tensor, VARIADIC) {
  EACH_LANE(l, w->on) {
    const TensorMap map = read_map(w, l, OPERAND(2));
    u32 target = OPERAND(1)[l], line_bytes = map.box[0] * map.item_bytes, lines = 1;
    s32 corner[5];
    if (map.rank != in->count) fault(w, l, "a %ud copy with a tensor map of rank %u", in->count, map.rank);
    for (u32 axis = 0; axis < map.rank; axis++) corner[axis] = OPERAND(3 + axis)[l];
    for (u32 axis = 1; axis < map.rank; axis++) lines *= map.box[axis];
    if (target % 128) fault(w, l, "misaligned tensor copy to %#x, which is no multiple of 128", target);
    if (corner[0] * map.item_bytes % UNIT)
      fault(w, l, "misaligned tensor copy from item %d, which is no multiple of 16 bytes", corner[0]);
    u32 mbarrier = report_bulk_copy(w, in, 0, l, lines * line_bytes);
    for (u32 line = 0; line < lines; line++, target += line_bytes) {
      u8 data[256 * 8];
      read_line(w, l, &map, corner, line, data);
      for (u32 i = 0; i < line_bytes; i += UNIT)
        memcpy(write_by_copy(w, l, swizzled(target + i, map.swizzle_bytes), mbarrier), data + i, UNIT);
    }
    launch.record.requests++;
  }
}

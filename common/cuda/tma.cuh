// The tensor memory accelerator (TMA): one thread names a box of a tensor, and the hardware copies it.
//
// A box here is some rows of one head, 64 elements wide, and is called a panel. In shared memory its
// rows are 128 bytes apart and have part 4's swizzle, so a panel must start on a multiple of 1,024 bytes.
#pragma once
#include "attention.cuh"
#include "barrier.cuh"

constexpr int PANEL_COLUMNS = 64;
constexpr int PANEL_ROW_BYTES = PANEL_COLUMNS * sizeof(Element);

// A tensor's address, sizes and strides, and the shape of its box. The launcher has the driver encode it.
struct alignas(64) TensorMap {
  u32 opaque[32];
};

// The argument of a Hopper attention kernel. It must be __grid_constant__, as TMA reads the maps in place.
struct TmaProblem : Problem<Element> {
  u32* counter;                          // starts at 0
  TensorMap Q_map, K_map, V_map, O_map;  // Their boxes have block_q, block_kv, block_kv and 16 rows.
};

// Where a box starts in a [batch, length, heads, HEAD_DIM] tensor.
struct Corner {
  int row, head, sequence;
};

// Starts copying a panel into shared memory. Rows past the end arrive as zeros, and count as bytes.
DEVICE void tma_load(u32 address, const TensorMap& map, Corner corner, int panel, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(address), "l"(&map), "r"(panel * PANEL_COLUMNS), "r"(corner.row), "r"(corner.head),
        "r"(corner.sequence), "r"(barrier)
      : "memory");
}

// Starts copying a panel out of shared memory. Rows past the end are dropped.
DEVICE void tma_store(u32 address, const TensorMap& map, Corner corner, int panel) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
               :
               : "r"(address), "l"(&map), "r"(panel * PANEL_COLUMNS), "r"(corner.row), "r"(corner.head),
                 "r"(corner.sequence)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// TMA also moves plain runs of bytes, with no map. Addresses and sizes are multiples of 16.
// This store adds to the floats at its destination, each of them atomically.
DEVICE void bulk_add(float* destination, u32 address, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(destination), "r"(address), "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's stores have read their shared memory, which may then be reused.
DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Waits until they have also reached global memory, and orders them before what the thread does next.
DEVICE void tma_store_finish() {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async;" ::: "memory");
}

// TMA and wgmma reach shared memory by a path of their own, the async proxy. A thread's ordinary
// stores are visible to them only after this fence.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

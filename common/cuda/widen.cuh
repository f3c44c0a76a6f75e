// Elements as FP32, for the few kernels that do arithmetic on them outside the tensor cores.
#pragma once
#include "base.cuh"

DEVICE float widen(fp32 x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(fp16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// One of the two 16-bit elements in a register.
DEVICE float widen(u32 pair, int which) {
  if constexpr (is_same<Element, bf16>) return __uint_as_float(which ? pair & 0xffff0000 : pair << 16);
  return widen(fp16{u16(pair >> 16 * which)});
}

// A feature's ids, in bags whose rows are added up.
#pragma once

#include <cstdint>

#include "custom_ops/optimizers/grouping.h"

namespace tso {

// The caller vouches that the bags cover the ids, in order.
struct Bags {
  Ids ids;
  int64_t count = 0;
  int64_t size = 1;                 // Of every bag,
  const int64_t* splits = nullptr;  // or, if they differ, where each begins and the last ends.
  const void* weights = nullptr;    // One for each id, in the working precision, unless all are 1.
  bool skips_zero = false;          // Whether id 0 is padding.

  int64_t Begin(int64_t bag) const { return splits ? splits[bag] : bag * size; }
};

}  // namespace tso

// Asks for a row before it is needed. Waiting for memory is most of what a sparse step does.
#pragma once

#include <algorithm>
#include <cstdint>

namespace tso {

// Tuned on `python -m benchmarks shapes whole_step`.
constexpr int64_t kLine = 64;
constexpr int64_t kLinesAhead = 128;  // Cache lines requested ahead of the row in hand.
constexpr int64_t kBagsAhead = 8;     // The bags' own rows are no further than the last level.

// How many rows ahead that is, if each is in `arrays` arrays.
inline int64_t RowsAhead(int64_t row_bytes, int arrays) {
  const int64_t lines = std::max<int64_t>((row_bytes + kLine - 1) / kLine, 1);
  return std::clamp<int64_t>(kLinesAhead / (lines * arrays), 1, 32);
}

// Forced inline: GCC takes a function that only prefetches for pure, and drops calls to it.
template <int kWrite>
__attribute__((always_inline)) inline void Fetch(const void* start, int64_t bytes) {
  if (__builtin_constant_p(bytes) && bytes % kLine == 0) {  // TensorFlow aligns such rows.
    for (int64_t at = 0; at < bytes; at += kLine) {
      __builtin_prefetch(static_cast<const char*>(start) + at, kWrite);
    }
    return;
  }
  // The hardware follows a long row by itself.
  const uintptr_t first = reinterpret_cast<uintptr_t>(start);
  const uintptr_t end = first + std::min<int64_t>(bytes, 16 * kLine);
  for (uintptr_t line = first & -kLine; line < end; line += kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), kWrite);
  }
}

}  // namespace tso

// Weights kept in integer slices. tf_sparse_optim/puma/_training/slice_paths.py has the same arithmetic.
#pragma once

#include <cstdint>
#include <vector>

namespace tso::slices {

// Slice k is a signed integer of bits[k] bits, and weighs 2**(digit_bits * k).
struct Format {
  // Throws unless every slice holds a digit and the digits make at most 32 bits.
  Format(int64_t digit_bits, const std::vector<int64_t>& bits);

  int count() const { return static_cast<int>(bits.size()); }
  int bytes(int k) const { return bits[k] <= 8 ? 1 : bits[k] <= 16 ? 2 : 8; }
  int64_t high(int k) const { return (int64_t{1} << (bits[k] - 1)) - 1; }

  int digit_bits;
  std::vector<int> bits;
};

enum class Action {
  kRead,
  kAdd,      // Adds the digits of `input`, with no carry.
  kResolve,  // Writes each cell's value back as centred digits.
  kWrite,    // Makes `input` the value, in the cells that do not hold it already.
};

// What is counted, after the clipped updates of each slice.
enum Count { kUpdates, kNans, kOverflows, kOtherCounts };

struct Job {
  Action action = Action::kRead;
  std::vector<void*> slices;  // Each [.., width], of Format::bytes integers.
  int64_t width = 0;
  const int64_t* ids = nullptr;  // Distinct rows of the slices. Null means 0, 1, 2...
  int64_t rows = 0;              // Of `ids`, `input` and `values`.
  double unit = 1;
  double old_unit = 1;  // For kWrite: the unit in which the slices were written.
  bool stochastic = false;
  uint32_t stream = 0;
  int threads = 1;
};

// Stores the cells' new values in `values`, and the counts in counts[0 .. count + kOtherCounts).
template <class T>
void Run(const Format& format, const Job& job, const T* input, T* values, int64_t* counts);

}  // namespace tso::slices

// Runs a rule over the touched rows of many variables: checks ids, groups them, sums duplicates,
// prefetches and shares the work among threads.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "custom_ops/optimizers/grouping.h"
#include "custom_ops/optimizers/ledger.h"
#include "custom_ops/optimizers/narrow.h"
#include "custom_ops/optimizers/row.h"

namespace tso {

struct Array {
  void* data = nullptr;
  Storage storage = Storage::kWorking;
  bool per_row = false;
};

// A variable, its state and its gradient. The caller vouches for every size.
struct Table {
  const std::string* name = nullptr;
  int64_t rows = 0, width = 0;
  bool precise = false;  // Works in float64 rather than float32.
  Array arrays[1 + kMaxSlots];  // The weights, then the slots.
  int array_count = 1;
  int64_t* touches = nullptr;
  const Ledger* ledger = nullptr;
  double decay = 0;  // The share of a weight that this step's weight decay takes.

  const void* gradient = nullptr;
  void* looked_up = nullptr;  // In place of a gradient: gets the weights of each of `ids`.
  bool sparse = false;
  Ids ids;                      // The rows of a sparse step,
  int64_t first = 0, last = 0;  // or the range [first, last) of a dense one.
};

struct Step {
  const Rule* rule = nullptr;  // Without one, rows only catch up with their ledger.
  const double* scalars = nullptr;
  int64_t number = 0;  // Seeds stochastic rounding.
  bool skip_nonfinite = false;
  int threads = 1;
};

// Returns the number of rows skipped. If an id is out of range, throws before writing anything.
int64_t Apply(const Step& step, const std::vector<Table>& tables);

}  // namespace tso

// Runs a rule over the touched rows of many variables: checks ids, groups them, sums duplicates,
// prefetches and shares the work among threads.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "custom_ops/optimizers/bags.h"
#include "custom_ops/optimizers/ledger.h"
#include "custom_ops/optimizers/narrow.h"
#include "custom_ops/optimizers/row.h"

namespace tso {

struct Array {
  void* data = nullptr;
  Encoding encoding = Encoding::kWorking;
  bool per_row = false;
};

// Where a variable and its state lie.
struct Storage {
  const std::string* name = nullptr;
  int64_t rows = 0, width = 0;
  bool precise = false;         // Works in float64 rather than float32.
  Array arrays[1 + kMaxSlots];  // The weights, then the slots.
  int array_count = 1;
  int64_t* touches = nullptr;      // If rows count their steps.
  const Ledger* ledger = nullptr;  // In exact mode.
};

// Which rows are meant: [first, last), or ids that may repeat.
struct Range {
  int64_t first, last;
};
using Selection = std::variant<Range, Ids>;

// Where their gradients come from. Each row first catches up with its ledger, if it has one.
struct Gradient {
  const void* rows;  // One for each row of the variable, or for each id.
};
struct PooledGradient {
  const void* rows;  // One for each bag, which its ids share by their weights.
  Bags bags;
};
struct CatchUp {};  // Nowhere.
struct LookUp {     // Nowhere, and the weights of each id are copied out.
  void* rows;
};
using Source = std::variant<Gradient, PooledGradient, CatchUp, LookUp>;

// What a step does to one variable. The caller vouches for every size.
struct Job {
  Storage storage;
  Selection selection;
  Source source;
  double decay = 0;  // The share of a weight that weight decay takes.
};

struct Step {
  const Rule* rule = nullptr;          // Only a gradient needs one.
  const double* parameters = nullptr;  // In the order of the rule's.
  int64_t number = 0;                  // Seeds stochastic rounding.
  bool skip_nonfinite = false;
  int threads = 1;
};

// Asks for huge pages, before rows are visited at random.
void PrepareMemory(const Storage& storage);

// Returns the number of rows skipped. If an id is out of range, throws before writing anything.
int64_t Apply(const Step& step, const std::vector<Job>& jobs);

}  // namespace tso

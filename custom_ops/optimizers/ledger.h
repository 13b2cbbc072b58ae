// Exact mode: what idle rows have missed, and how they make it up.
// The method and the layout are those of tf_sparse_optim/_table/ledger.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "custom_ops/optimizers/row.h"

namespace tso {

struct Ledger {
  // Columns of the history: the log of the weight decay so far, as it was at the entry's step and
  // when its sums last changed; then one sum for each node.
  enum Column { kDecayThen, kDecayAtSums, kSums };
  static constexpr int64_t kFine = 128;

  int64_t* clock;
  int64_t* stamps;
  double* history;
  int64_t length;  // Of the history, a power of two.
  const double* nodes;
  int64_t node_count;
  const double* terms;  // A row for each age, from 1 to `window`, and a column for each node.
  int64_t window;
  int mover, scale;  // The slots that move a row, and that scale the move; -1 for none.
  double epsilon;
  int slot_count;
  std::vector<double> powers[kMaxSlots];  // rate**k for k < kFine, then rate**(kFine * k).

  void SetRates(const double* rates) {
    for (int s = 0; s < slot_count; ++s) {
      std::vector<double>& table = powers[s];
      table.assign(kFine + length / kFine + 1, 1.0);
      for (int64_t k = 1; k < kFine; ++k) table[k] = table[k - 1] * rates[s];
      const double coarse = table[kFine - 1] * rates[s];
      for (size_t k = kFine + 1; k < table.size(); ++k) table[k] = table[k - 1] * coarse;
    }
  }

  double* Entry(uint64_t step) const {
    return history + (step & (length - 1)) * (kSums + node_count);
  }

  // Brings a row up to the clock. `sum` is scratch space of twice its width.
  template <class T>
  void CatchUp(int64_t id, const Row<T>& row, T* sum) const {
    const uint64_t now = *clock, gap = (now - static_cast<uint64_t>(stamps[id])) & (length - 1);
    if (gap == 0) return;
    stamps[id] = *clock;
    const int64_t width = row.width;
    T* const w = row.w;
    const double* const entry = Entry(now - gap);
    const double log_decay = Entry(now)[kDecayThen];
    const auto since = [=](double then) {
      return then == log_decay ? 1 : std::exp(log_decay - then);
    };
    if (entry[kDecayThen] != log_decay) {
      const T decay = since(entry[kDecayThen]);
      for (int64_t i = 0; i < width; ++i) w[i] *= decay;
    }
    if (mover >= 0) Coast(row, entry + kSums, since(entry[kDecayAtSums]), sum);
    for (int s = 0; s < slot_count; ++s) {
      const T factor = powers[s][gap % kFine] * powers[s][kFine + gap / kFine];
      T* const slot = row.slot[s];
      for (int64_t i = 0; i < width; ++i) slot[i] *= factor;
    }
  }

  // Records a step.
  void Advance(double drive, double decay) const {
    const uint64_t now = *clock;
    const double log_decay = Entry(now)[kDecayThen] + std::log1p(-decay);
    for (int64_t age = 0; age < window; ++age) {
      double* const entry = Entry(now - age);
      entry[kDecayAtSums] = log_decay;
      for (int64_t k = 0; k < node_count; ++k) {
        entry[kSums + k] = entry[kSums + k] * (1 - decay) + drive * terms[age * node_count + k];
      }
    }
    double* const fresh = Entry(now + 1);
    fresh[kDecayThen] = fresh[kDecayAtSums] = log_decay;
    std::fill_n(fresh + kSums, node_count, 0.0);
    *clock = static_cast<int64_t>(now + 1);
  }

  // Starts anew. Every row must be caught up.
  void Rewind(int64_t rows) const {
    std::fill_n(stamps, rows, 0);
    std::fill_n(Entry(0), kSums + node_count, 0.0);
    *clock = 0;
  }

 private:
  template <class T>
  void Coast(const Row<T>& row, const double* sums, double decay, T* __restrict sum) const {
    const int64_t width = row.width;
    T* __restrict const w = row.w;
    const T* __restrict const m = row.slot[mover];
    if (scale < 0) {
      const T weight = sums[0] * decay;
      for (int64_t i = 0; i < width; ++i) w[i] += weight * m[i];
      return;
    }
    const T* __restrict const v = row.slot[scale];
    T* __restrict const root = sum + width;
    const T floor = epsilon;
    for (int64_t i = 0; i < width; ++i) root[i] = std::sqrt(v[i]), sum[i] = 0;
    for (int64_t k = 0; k < node_count; ++k) {
      const T weight = sums[k] * decay, node = nodes[k];
      for (int64_t i = 0; i < width; ++i) sum[i] += weight * m[i] / (root[i] * node + floor);
    }
    for (int64_t i = 0; i < width; ++i) w[i] += sum[i];
  }
};

}  // namespace tso

// The driver's loops over rows: sums duplicates, prefetches, and calls the rule.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "custom_ops/optimizers/driver.h"
#include "custom_ops/optimizers/prefetch.h"

namespace tso {

constexpr int64_t kRunElements = 1024;  // A dense run that stays in the first-level cache.

// What a thread keeps between steps, so that a step allocates little.
template <class T>
struct Scratch {
  Groups groups;
  std::vector<T> values;
};

// Updates rows of one variable, for one task. `kWidth` is their width, or 0.
template <class T, int kWidth>
class Worker {
 public:
  Worker(const Step& step, const Job& job, Isa isa, Scratch<T>& scratch)
      : step_(step), storage_(job.storage), decay_(job.decay), groups_(scratch.groups) {
    const Storage& table = job.storage;
    body_ = step.rule ? step.rule->Body<T>(isa) : nullptr;
    row_.sparse = std::holds_alternative<Ids>(job.selection);
    by_row_ = table.touches || table.ledger || step.skip_nonfinite;
    for (int a = 0; a < table.array_count; ++a) {
      const Array& array = table.arrays[a];
      by_row_ |= array.per_row;
      narrow_ |= array.encoding != Encoding::kWorking;
      const int64_t size = array.encoding == Encoding::kWorking ? sizeof(T) : sizeof(uint16_t);
      row_bytes_[a] = size * (array.per_row ? 1 : table.width);
    }
    room_ = row_.sparse || by_row_ ? table.width : kRunElements;
    // The summed gradient, two rows for the ledger, and a widened copy of each array.
    const size_t needed = room_ * (3 + table.array_count) + kLine;
    if (scratch.values.size() < needed) scratch.values.resize(needed);
    buffer_ = scratch.values.data();
    buffer_ += (-reinterpret_cast<uintptr_t>(buffer_) % kLine) / sizeof(T);
  }

  int64_t skipped() const { return skipped_; }

  // Elements [begin, end), or the rows that start among them.
  template <class From>
  void Dense(const From& source, int64_t begin, int64_t end) {
    const int64_t width = storage_.width;
    if (by_row_) begin = (begin + width - 1) / width * width;
    for (int64_t at = begin; at < end; at += room_) {
      const int64_t count = by_row_ ? width : std::min(room_, end - at);
      Visit(at / width, at, count);
      if constexpr (std::is_same_v<From, Gradient>) {
        Update(at / width, at, static_cast<const T*>(source.rows) + at);
      }
    }
  }

  template <class From>
  void Sparse(const From& source, const Occurrence* occurrences, int64_t size,
              const uint32_t* bag_of) {
    bag_of_ = bag_of;
    groups_.Find(occurrences, size);
    const int64_t width = kWidth ? kWidth : storage_.width, count = groups_.count;
    const int64_t* const ids = groups_.ids.data();
    ahead_ = RowsAhead(width * sizeof(T), storage_.array_count);
    for (int64_t i = 0; i < std::min(ahead_, count); ++i) FetchRow(ids[i]);
    for (int64_t i = 0, at = 0; i < count; at = groups_.ends[i++]) {
      if (i + ahead_ < count) FetchRow(ids[i + ahead_]);
      Visit(ids[i], ids[i] * width, width);
      Serve(source, ids[i], at, groups_.ends[i], size);
    }
  }

 private:
  int64_t Width() const { return kWidth ? kWidth : row_.width; }

  // Each of these finishes row `id`, whose occurrences are [at, end) of the part's `size`.
  void Serve(const CatchUp&, int64_t, int64_t, int64_t, int64_t) {}

  void Serve(const LookUp& source, int64_t, int64_t at, int64_t end, int64_t size) {
    for (; at < end; ++at) {
      std::copy_n(row_.w, Width(), RowAt<1>(static_cast<T*>(source.rows), at, size));
    }
  }

  void Serve(const Gradient& source, int64_t id, int64_t at, int64_t end, int64_t size) {
    const T* const rows = static_cast<const T*>(source.rows);
    const int64_t width = Width();
    const T* g = RowAt<0>(rows, at++, size);
    for (T* const sum = buffer_; at < end; g = sum) {
      const T* const more = RowAt<0>(rows, at++, size);
      TSO_INDEPENDENT
      for (int64_t k = 0; k < width; ++k) sum[k] = g[k] + more[k];
    }
    Update(id, id * width, g);
  }

  void Serve(const PooledGradient& source, int64_t id, int64_t at, int64_t end, int64_t size) {
    if (id == 0 && source.bags.skips_zero) return;
    const uint32_t* const positions = groups_.positions.data();
    const T* const weights = static_cast<const T*>(source.bags.weights);
    const int64_t width = Width();
    const auto of_bag = [&](int64_t i) {
      const int64_t bag = weights ? bag_of_[positions[i]] : positions[i];
      return static_cast<const T*>(source.rows) + bag * width;
    };
    T held[kWidth ? kWidth : 1];
    T* const sum = kWidth ? held : buffer_;
    std::fill_n(sum, width, T(0));
    for (; at < end; ++at) {
      if (at + kBagsAhead < size) Fetch<0>(of_bag(at + kBagsAhead), width * sizeof(T));
      const T* const more = of_bag(at);
      const T weight = weights ? weights[positions[at]] : 1;
      TSO_INDEPENDENT
      for (int64_t k = 0; k < width; ++k) sum[k] += weight * more[k];
    }
    if constexpr (kWidth > 0) std::copy_n(held, kWidth, buffer_);
    Update(id, id * width, buffer_);
  }

  // The row of the batch for occurrence `at`. It also asks for a later one.
  template <int kWrite, class Element>
  Element* RowAt(Element* rows, int64_t at, int64_t size) const {
    const uint32_t* const positions = groups_.positions.data();
    const int64_t width = Width();
    if (at + ahead_ < size) Fetch<kWrite>(rows + positions[at + ahead_] * width, width * sizeof(T));
    return rows + positions[at] * width;
  }

  __attribute__((always_inline)) void FetchRow(int64_t id) const {
    for (int a = 0; a < storage_.array_count; ++a) {
      const char* const row = static_cast<char*>(storage_.arrays[a].data) + id * row_bytes_[a];
      if (row_bytes_[a] == kWidth * sizeof(T)) {
        Fetch<1>(row, kWidth * sizeof(T));
      } else {
        Fetch<1>(row, row_bytes_[a]);
      }
    }
    if (storage_.touches) __builtin_prefetch(storage_.touches + id, 1);
    if (storage_.ledger) __builtin_prefetch(storage_.ledger->stamps + id, 1);
  }

  static bool Finite(const T* g, int64_t count) {
    int bad = 0;
    for (int64_t i = 0; i < count; ++i) bad |= !(std::abs(g[i]) <= std::numeric_limits<T>::max());
    return !bad;
  }

  T*& Pointer(int a) { return a == 0 ? row_.w : row_.slot[a - 1]; }

  // Points at `count` elements from `offset`, which are row `id` if rows matter.
  void Visit(int64_t id, int64_t offset, int64_t count) {
    row_.width = count;
    for (int a = 0; a < storage_.array_count; ++a) {
      const Array& array = storage_.arrays[a];
      Pointer(a) = array.encoding == Encoding::kWorking
                       ? static_cast<T*>(array.data) + (array.per_row ? id : offset)
                       : buffer_ + (3 + a) * room_;
    }
    if (storage_.ledger) storage_.ledger->CatchUp<kWidth>(id, row_, buffer_ + room_);
  }

  // Applies the rule to what was visited last.
  void Update(int64_t id, int64_t offset, const T* g) {
    const int64_t count = Width();
    row_.g = g;
    if (const Ledger* ledger = storage_.ledger) {
      ledger->stamps[id] = static_cast<int64_t>(static_cast<uint64_t>(*ledger->clock) + 1);
    }
    if (step_.skip_nonfinite && !Finite(g, count)) {
      ++skipped_;
      return;
    }
    if (narrow_) Convert</*kStore=*/false>(offset, count);
    if (storage_.touches) {
      int64_t& touches = storage_.touches[id];
      touches += touches < std::numeric_limits<int64_t>::max();
      row_.touches = static_cast<double>(touches);
    }
    if (decay_ != 0) {
      const T decay = decay_;
      T* const w = row_.w;
      for (int64_t i = 0; i < count; ++i) w[i] -= decay * w[i];
    }
    body_(row_, step_.parameters);
    if (narrow_) Convert</*kStore=*/true>(offset, count);
  }

  template <bool kStore>
  void Convert([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t count) {
    if constexpr (std::is_same_v<T, float>) {
      for (int a = 0; a < storage_.array_count; ++a) {
        const Array& array = storage_.arrays[a];
        if (array.encoding == Encoding::kWorking) continue;
        uint16_t* const stored = static_cast<uint16_t*>(array.data) + offset;
        if constexpr (kStore) {
          const uint32_t key = Scramble(static_cast<uint32_t>(step_.number) * 8u + a);
          Narrow(array.encoding, Pointer(a), count, key + static_cast<uint32_t>(offset), stored);
        } else {
          Widen(array.encoding, stored, count, Pointer(a));
        }
      }
    }
  }

  const Step& step_;
  const Storage& storage_;
  const double decay_;
  Groups& groups_;
  RowBody<T> body_;
  Row<T> row_{};
  bool by_row_, narrow_ = false;
  int64_t row_bytes_[1 + kMaxSlots] = {};
  int64_t room_, ahead_ = 0, skipped_ = 0;
  T* buffer_;
  const uint32_t* bag_of_ = nullptr;  // By position.
};

}  // namespace tso

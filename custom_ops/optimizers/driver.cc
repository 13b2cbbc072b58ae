#include "custom_ops/optimizers/driver.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>

#include "custom_ops/runtime/huge_pages.h"
#include "custom_ops/runtime/isa.h"
#include "custom_ops/runtime/parallel.h"

namespace tso {
namespace {

// Tuned on `python -m benchmarks shapes`.
constexpr int64_t kLine = 64;
constexpr int64_t kLinesAhead = 96;       // Cache lines requested ahead of the row in hand.
constexpr int64_t kTaskElements = 32768;  // The work in one task,
constexpr int64_t kRowCost = 48;          // a scattered row costing this many elements extra.
constexpr int64_t kRunElements = 1024;    // A dense run that stays in the first-level cache.

// What a thread keeps between steps, so that a step allocates little.
template <class T>
struct Scratch {
  Groups groups;
  std::vector<T> values;
};

// Updates rows of one table, for one task.
template <class T>
class Worker {
 public:
  Worker(const Step& step, const Table& table, Isa isa, Scratch<T>& scratch)
      : step_(step), table_(table), groups_(scratch.groups) {
    body_ = step.rule ? step.rule->Body<T>(isa) : nullptr;
    row_.h = step.scalars;
    row_.sparse = table.sparse;
    by_row_ = table.touches || table.ledger || step.skip_nonfinite;
    for (int a = 0; a < table.array_count; ++a) {
      const Array& array = table.arrays[a];
      by_row_ |= array.per_row;
      narrow_ |= array.storage != Storage::kWorking;
      const int64_t size = array.storage == Storage::kWorking ? sizeof(T) : sizeof(uint16_t);
      row_bytes_[a] = size * (array.per_row ? 1 : table.width);
    }
    room_ = table.sparse || by_row_ ? table.width : kRunElements;
    // The summed gradient, two rows for the ledger, and a widened copy of each array.
    const size_t needed = room_ * (3 + table.array_count) + kLine;
    if (scratch.values.size() < needed) scratch.values.resize(needed);
    buffer_ = scratch.values.data();
    buffer_ += (-reinterpret_cast<uintptr_t>(buffer_) % kLine) / sizeof(T);
  }

  int64_t skipped() const { return skipped_; }

  // Elements [begin, end), or the rows that start among them.
  void Dense(int64_t begin, int64_t end) {
    const int64_t width = table_.width;
    const T* const gradient = static_cast<const T*>(table_.gradient);
    if (by_row_) begin = (begin + width - 1) / width * width;
    for (int64_t at = begin; at < end; at += room_) {
      const int64_t count = by_row_ ? width : std::min(room_, end - at);
      Update(at / width, at, count, gradient ? gradient + at : nullptr);
    }
  }

  void Sparse(const Occurrence* occurrences, int64_t size) {
    groups_.Find(occurrences, size);
    const int64_t width = table_.width, count = groups_.count;
    const int64_t* const ids = groups_.ids.data();
    const uint32_t* const positions = groups_.positions.data();
    const T* const gradient = static_cast<const T*>(table_.gradient);
    T* const looked_up = static_cast<T*>(table_.looked_up);
    const int64_t bytes = width * sizeof(T), lines = (bytes + kLine - 1) / kLine;
    const int64_t ahead = std::clamp<int64_t>(kLinesAhead / (lines * table_.array_count), 1, 32);
    const auto next_gradient = [&](int64_t at) {
      if (at + ahead < size) Fetch<0>(gradient + positions[at + ahead] * width, bytes);
      return gradient + positions[at] * width;
    };
    for (int64_t i = 0; i < std::min(ahead, count); ++i) FetchRow(ids[i]);
    for (int64_t i = 0, at = 0; i < count; ++i) {
      if (i + ahead < count) FetchRow(ids[i + ahead]);
      const T* g = nullptr;
      if (gradient) {
        g = next_gradient(at++);
        for (T* const sum = buffer_; at < groups_.ends[i]; g = sum) {
          const T* const more = next_gradient(at++);
          TSO_INDEPENDENT
          for (int64_t k = 0; k < width; ++k) sum[k] = g[k] + more[k];
        }
      }
      Update(ids[i], ids[i] * width, width, g);
      for (; looked_up && at < groups_.ends[i]; ++at) {
        if (at + ahead < size) Fetch<1>(looked_up + positions[at + ahead] * width, bytes);
        std::copy_n(row_.w, width, looked_up + positions[at] * width);
      }
    }
  }

 private:
  // Forced inline: GCC takes a function that only prefetches for pure, and drops calls to it.
  template <int kWrite>
  __attribute__((always_inline)) static void Fetch(const void* start, int64_t bytes) {
    // The hardware follows a long row by itself.
    const uintptr_t first = reinterpret_cast<uintptr_t>(start);
    const uintptr_t end = first + std::min<int64_t>(bytes, 16 * kLine);
    for (uintptr_t line = first & -kLine; line < end; line += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(line), kWrite);
    }
  }

  __attribute__((always_inline)) void FetchRow(int64_t id) const {
    for (int a = 0; a < table_.array_count; ++a) {
      Fetch<1>(static_cast<char*>(table_.arrays[a].data) + id * row_bytes_[a], row_bytes_[a]);
    }
    if (table_.touches) __builtin_prefetch(table_.touches + id, 1);
    if (table_.ledger) __builtin_prefetch(table_.ledger->stamps + id, 1);
  }

  static bool Finite(const T* g, int64_t count) {
    int bad = 0;
    for (int64_t i = 0; i < count; ++i) bad |= !(std::abs(g[i]) <= std::numeric_limits<T>::max());
    return !bad;
  }

  T*& Pointer(int a) { return a == 0 ? row_.w : row_.slot[a - 1]; }

  // Updates `count` elements from `offset`, which are row `id` if rows matter.
  void Update(int64_t id, int64_t offset, int64_t count, const T* g) {
    row_.width = count;
    row_.g = g;
    for (int a = 0; a < table_.array_count; ++a) {
      const Array& array = table_.arrays[a];
      Pointer(a) = array.storage == Storage::kWorking
                       ? static_cast<T*>(array.data) + (array.per_row ? id : offset)
                       : buffer_ + (3 + a) * room_;
    }
    if (const Ledger* ledger = table_.ledger) {
      ledger->CatchUp(id, row_, buffer_ + room_);
      const uint64_t next = static_cast<uint64_t>(*ledger->clock) + 1;
      if (body_) ledger->stamps[id] = static_cast<int64_t>(next);
    }
    if (!body_) return;
    if (step_.skip_nonfinite && !Finite(g, count)) {
      ++skipped_;
      return;
    }
    if (narrow_) Convert</*kStore=*/false>(offset, count);
    if (table_.touches) {
      int64_t& touches = table_.touches[id];
      touches += touches < std::numeric_limits<int64_t>::max();
      row_.n = static_cast<double>(touches);
    }
    if (table_.decay != 0) {
      const T decay = table_.decay;
      T* const w = row_.w;
      for (int64_t i = 0; i < count; ++i) w[i] -= decay * w[i];
    }
    body_(row_);
    if (narrow_) Convert</*kStore=*/true>(offset, count);
  }

  template <bool kStore>
  void Convert([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t count) {
    if constexpr (std::is_same_v<T, float>) {
      for (int a = 0; a < table_.array_count; ++a) {
        const Array& array = table_.arrays[a];
        if (array.storage == Storage::kWorking) continue;
        uint16_t* const stored = static_cast<uint16_t*>(array.data) + offset;
        if constexpr (kStore) {
          const uint32_t key = Scramble(static_cast<uint32_t>(step_.number) * 8u + a);
          Narrow(array.storage, Pointer(a), count, key + static_cast<uint32_t>(offset), stored);
        } else {
          Widen(array.storage, stored, count, Pointer(a));
        }
      }
    }
  }

  const Step& step_;
  const Table& table_;
  Groups& groups_;
  RowBody<T> body_;
  Row<T> row_{};
  bool by_row_, narrow_ = false;
  int64_t row_bytes_[1 + kMaxSlots] = {};
  int64_t room_, skipped_ = 0;
  T* buffer_;
};

// Part `begin` of a sparse table, or elements [begin, end) of a dense one.
struct Task {
  size_t table;
  int64_t begin, end;
  int64_t cost;
};

template <class T>
int64_t Run(const Step& step, const Table& table, const Parts& parts, const Task& task, Isa isa) {
  thread_local Scratch<T> scratch;
  Worker<T> worker(step, table, isa, scratch);
  Vectorized(isa, [&](auto) {
    if (table.sparse) {
      worker.Sparse(parts.begin(task.begin), parts.size(task.begin));
    } else {
      worker.Dense(task.begin, task.end);
    }
  });
  return worker.skipped();
}

void PrepareMemory(const Table& table) {
  for (int a = 0; a < table.array_count; ++a) {
    const Array& array = table.arrays[a];
    const size_t size = array.storage != Storage::kWorking ? 2 : table.precise ? 8 : 4;
    PreferHugePages(array.data, size * table.rows * (array.per_row ? 1 : table.width));
  }
  if (table.touches) PreferHugePages(table.touches, sizeof(int64_t) * table.rows);
  if (table.ledger) PreferHugePages(table.ledger->stamps, sizeof(int64_t) * table.rows);
}

}  // namespace

int64_t Apply(const Step& step, const std::vector<Table>& tables) {
  int64_t work = 0;
  std::vector<size_t> sparse;
  for (size_t t = 0; t < tables.size(); ++t) {
    const Table& table = tables[t];
    if (table.sparse) sparse.push_back(t);
    work += table.sparse ? table.ids.count * (table.width + kRowCost)
                         : (table.last - table.first) * table.width;
  }
  // Waking a thread costs more than a small step does.
  const int threads = static_cast<int>(std::min<int64_t>(step.threads, work / kTaskElements / 2));

  std::vector<Parts> parts(tables.size());
  ParallelFor(threads, sparse.size(), [&](int64_t i) {
    const Table& table = tables[sparse[i]];
    CheckIds(table.ids, table.rows, *table.name);
    // Parts grow with a huge batch, as cutting slows down when it writes to too many at once.
    const int64_t count = table.ids.count;
    const int64_t size =
        std::max<int64_t>({2 * kTaskElements / (table.width + kRowCost), 64, count / 512});
    const int64_t most = std::max(2 * size, count / (2 * std::max(threads, 1)));
    parts[sparse[i]].Cut(table.ids, table.rows, size, most);
  });

  std::vector<Task> tasks;
  for (size_t t = 0; t < tables.size(); ++t) {
    const Table& table = tables[t];
    if (table.width == 0) continue;
    if (table.sparse) {
      PrepareMemory(table);
      for (int64_t part = 0; part < parts[t].count(); ++part) {
        const int64_t size = parts[t].size(part);
        if (size > 0) tasks.push_back({t, part, 0, size * (table.width + kRowCost)});
      }
    } else {
      const int64_t end = table.last * table.width;
      for (int64_t at = table.first * table.width; at < end; at += kTaskElements) {
        const int64_t size = std::min(kTaskElements, end - at);
        tasks.push_back({t, at, at + size, size});
      }
    }
  }
  // The part with a hot row starts first, so that the others fill the time that it takes.
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const Task& a, const Task& b) { return a.cost > b.cost; });

  const Isa isa = BestIsa();
  std::atomic<int64_t> skipped{0};
  ParallelFor(threads, tasks.size(), [&](int64_t i) {
    const Table& table = tables[tasks[i].table];
    const auto run = table.precise ? Run<double> : Run<float>;
    if (const int64_t count = run(step, table, parts[tasks[i].table], tasks[i], isa)) {
      skipped += count;
    }
  });
  return skipped;
}

}  // namespace tso

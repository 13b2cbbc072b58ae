// The columns that fire are listed first. Each row then takes all examples in turn by itself, so
// the work goes with the pulses and not with the cells.
#include "custom_ops/analog/pulses.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "custom_ops/analog/stream.h"
#include "custom_ops/runtime/isa.h"
#include "custom_ops/runtime/parallel.h"

namespace tso::analog {
namespace {

constexpr int64_t kExamplesAtOnce = 128, kTaskRows = 8;

float Largest(const float* values, int64_t count) {
  float largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(values[i]));
  return largest;
}

// Calls visit(slot) for each slot in which a line with this chance fires.
template <class Visit>
void ForEachFiring(int64_t slots, float chance, Stream& stream, const Visit& visit) {
  for (int64_t first = 0; chance > 0 && first < slots; first += 32) {
    uint32_t fired = stream.Fire(chance, static_cast<int>(std::min<int64_t>(slots - first, 32)));
    for (; fired; fired &= fired - 1) visit(first + __builtin_ctz(fired));
  }
}

// One update's pulses on the columns.
struct Train {
  float row_gain = 0;
  std::vector<uint32_t> fired;  // 2 * column + whether its error is positive, slot after slot.
  std::vector<size_t> starts;

  void Draw(const Pulses& p, float rate, float largest_x, const float* error, Stream& stream) {
    const float largest = Largest(error, p.columns);
    row_gain = 0;
    if (!(largest > 0 && largest_x > 0)) return;
    const float c = std::sqrt(rate / (static_cast<float>(p.slots) * p.step));
    const float balance = std::sqrt(largest) / std::sqrt(largest_x), gain = c / balance;
    row_gain = c * balance;
    // A counting sort by slot.
    std::vector<std::pair<uint32_t, uint32_t>> found;
    found.reserve(2 * p.columns);
    starts.assign(p.slots + 2, 0);
    for (int64_t j = 0; j < p.columns; ++j) {
      ForEachFiring(p.slots, gain * std::abs(error[j]), stream, [&](int64_t slot) {
        found.emplace_back(slot, 2 * j + (error[j] > 0));
        ++starts[slot + 2];
      });
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    fired.resize(found.size());
    for (const auto& [slot, entry] : found) fired[starts[slot + 1]++] = entry;
  }
};

inline void Pulse(const Pulses& p, const Cell& cell, bool is_down, Stream& stream, float& w) {
  const auto way = cell.way[is_down];
  float change = way.step * (1 + p.pulse_noise * stream.Normal(p.normals));
  if (p.is_soft) change *= 1 - w / way.bound;
  w = std::min(std::max(w + change, cell.way[1].bound), cell.way[0].bound);
}

void Apply(const Pulses& p, const Train& train, float x, const Cell* cells, Stream& stream,
           float* __restrict row) {
  const uint32_t is_negative = x < 0;
  ForEachFiring(p.slots, train.row_gain * std::abs(x), stream, [&](int64_t slot) {
    const uint32_t* end = train.fired.data() + train.starts[slot + 1];
    for (const uint32_t* entry = train.fired.data() + train.starts[slot]; entry < end; ++entry) {
      Pulse(p, cells[*entry / 2], (*entry & 1) ^ is_negative, stream, row[*entry / 2]);
    }
  });
}

float SymmetryPoint(const Pulses& p, const Cell& cell) {
  const auto up = cell.way[0], down = cell.way[1];
  return p.is_soft ? (up.step + down.step) / (up.step / up.bound + down.step / down.bound) : 0;
}

// Tiki-Taka, for the row that starts at these pointers. The other arrays are `size` further each.
void Transfer(const Pulses& p, const Cell* cells, int64_t size, Stream& stream, float* row) {
  std::vector<float> error(p.columns);
  for (int64_t j = 0; j < p.columns; ++j) {
    error[j] = SymmetryPoint(p, cells[size + j]) - row[size + j];
  }
  if (p.version == 1) {
    Train train;
    train.Draw(p, p.learning_rate, 1, error.data(), stream);
    return Apply(p, train, 1, cells, stream, row);
  }
  for (int64_t j = 0; j < p.columns; ++j) {
    float& buffer = row[2 * size + j];
    buffer -= p.learning_rate * error[j];
    if (std::abs(buffer) < p.step) continue;
    Pulse(p, cells[j], buffer < 0, stream, row[j]);
    buffer = 0;
  }
}

}  // namespace

void AddOuter(const Pulses& p, const Cell* cells, const float* x, const float* error, float* arrays,
              int threads) {
  const int64_t size = p.groups * p.rows * p.columns, pulsed = p.version ? size : 0;
  const float rate = p.version ? p.fast_rate : p.learning_rate;
  if (p.rows * p.columns < 1024) threads = 1;
  std::vector<Train> trains(std::min(kExamplesAtOnce, p.examples));
  std::vector<int64_t> transferred(trains.size());
  const auto each = [threads, isa = BestIsa()](int64_t count, const auto& task) {
    ParallelFor(threads, count, [&](int64_t i) { Vectorized(isa, [&](auto) { task(i); }); });
  };
  uint64_t streams = 0;
  for (int64_t group = 0; group < p.groups; ++group) {
    for (int64_t start = 0; start < p.examples; start += kExamplesAtOnce) {
      const int64_t count = std::min(kExamplesAtOnce, p.examples - start);
      const int64_t first = group * p.examples + start;
      each(count, [&](int64_t e) {
        Stream stream(p.seed, streams + e);
        const float largest_x = Largest(x + (first + e) * p.rows, p.rows);
        trains[e].Draw(p, rate, largest_x, error + (first + e) * p.columns, stream);
        const int64_t updates = p.done + start + e + 1;
        const bool is_due = p.version && updates % p.every == 0;
        transferred[e] = is_due ? (updates / p.every - 1) % p.rows : -1;
      });
      streams += count;
      each((p.rows + kTaskRows - 1) / kTaskRows, [&](int64_t task) {
        Stream stream(p.seed, streams + task);
        for (int64_t i = task * kTaskRows; i < std::min((task + 1) * kTaskRows, p.rows); ++i) {
          const int64_t at = (group * p.rows + i) * p.columns;
          for (int64_t e = 0; e < count; ++e) {
            const float value = x[(first + e) * p.rows + i];
            Apply(p, trains[e], value, cells + pulsed + at, stream, arrays + pulsed + at);
            if (transferred[e] == i) Transfer(p, cells + at, size, stream, arrays + at);
          }
        }
      });
      streams += p.rows;
    }
  }
}

}  // namespace tso::analog

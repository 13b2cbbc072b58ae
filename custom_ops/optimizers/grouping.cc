#include "custom_ops/optimizers/grouping.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "custom_ops/runtime/check.h"
#include "custom_ops/runtime/isa.h"

namespace tso {
namespace {

template <class Body>
void Typed(const Ids& ids, const Body& body) {
  if (ids.wide) {
    body(static_cast<const int64_t*>(ids.data));
  } else {
    body(static_cast<const int32_t*>(ids.data));
  }
}

// Maps into [0, range), for a range below 2**32. A large odd factor scatters the keys; one that
// cannot overflow keeps their order.
uint64_t Hash(int64_t key, uint64_t factor, uint64_t range) {
  return (static_cast<uint64_t>(key) * factor >> 32) * range >> 32;
}

}  // namespace

void CheckIds(const Ids& ids, int64_t rows, const std::string& variable) {
  Require(ids.count <= std::numeric_limits<int32_t>::max(), "A step on '", variable,
          "' takes fewer than 2**31 ids, got ", ids.count, ".");
  if (ids.count == 0) return;
  int64_t lowest = 0, highest = 0;
  Typed(ids, [&](const auto* id) {
    Vectorized(BestIsa(), [&](auto) {
      auto low = id[0], high = id[0];
      for (int64_t i = 1; i < ids.count; ++i) {
        low = std::min(low, id[i]);
        high = std::max(high, id[i]);
      }
      lowest = low;
      highest = high;
    });
  });
  Require(lowest >= 0 && highest < rows, "Ids of `", variable, "` must be in [0, ", rows, "), got ",
          lowest < 0 ? lowest : highest, ".");
}

template <class PartOf>
bool Parts::CutBy(const Ids& ids, const uint32_t* labels, int64_t parts, int64_t most,
                  const PartOf& part_of) {
  std::vector<uint32_t> next(parts);
  Typed(ids, [&](const auto* id) {
    for (int64_t i = 0; i < ids.count; ++i) ++next[part_of(id[i])];
  });
  starts_.assign(parts + 1, 0);
  for (int64_t part = 0; part < parts; ++part) {
    if (next[part] > most) return false;
    starts_[part + 1] = starts_[part] + next[part];
    next[part] = static_cast<uint32_t>(starts_[part]);
  }
  occurrences_.reset(new Occurrence[ids.count]);
  Typed(ids, [&, out = occurrences_.get(), count = ids.count](const auto* id) {
    for (int64_t i = 0; i < count; ++i)
      out[next[part_of(id[i])]++] = {id[i], labels ? labels[i] : i};
  });
  return true;
}

void Parts::Cut(const Ids& ids, const uint32_t* labels, int64_t rows, int64_t size, int64_t most) {
  if (ids.count == 0) return;
  const int64_t parts = (ids.count + size - 1) / size;
  // A range of rows has few pages, whose translations stay in cache.
  const uint64_t stretch = std::numeric_limits<uint64_t>::max() / rows;
  if (CutBy(ids, labels, parts, most, [=](int64_t id) { return Hash(id, stretch, parts); })) return;
  // Ids that are sorted by frequency crowd into one range. Close neighbours still stay together,
  // since narrow rows and per-row slots share cache lines.
  CutBy(ids, labels, parts, ids.count,
        [=](int64_t id) { return Hash(id >> 4, 0x9e3779b97f4a7c15u, parts); });
}

void Groups::Find(const Occurrence* occurrences, int64_t size) {
  if (static_cast<int64_t>(ids.size()) < size) {
    ids.resize(size);
    for (auto* vector : {&ends, &positions, &group_of_}) vector->resize(size);
  }
  // A roomy table, since a collision costs a mispredicted branch. It holds group numbers from 1.
  const uint64_t range = size < 4096 ? 8 * size : 2 * size;
  buckets_.assign(range, 0);
  uint32_t found = 0;
  for (int64_t i = 0; i < size; ++i) {
    const int64_t id = occurrences[i].id;
    uint64_t bucket = Hash(id, 0xd6e8feb86659fd93u, range);
    while (buckets_[bucket] != 0 && ids[buckets_[bucket] - 1] != id) {
      if (++bucket == range) bucket = 0;
    }
    if (buckets_[bucket] == 0) {
      ids[found] = id;
      ends[found] = 0;
      buckets_[bucket] = ++found;
    }
    ++ends[group_of_[i] = buckets_[bucket] - 1];
  }
  count = found;
  uint32_t start = 0;
  for (uint32_t group = 0; group < found; ++group) start += std::exchange(ends[group], start);
  for (int64_t i = 0; i < size; ++i) {
    positions[ends[group_of_[i]]++] = static_cast<uint32_t>(occurrences[i].position);
  }
}

}  // namespace tso

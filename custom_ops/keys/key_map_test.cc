// Random calls of small and crowded maps, against std::map. It is meant for the sanitizers.
#include "custom_ops/keys/key_map.h"

#include <cstdio>
#include <map>
#include <numeric>
#include <random>
#include <set>

namespace tso::keys {
namespace {

struct Owned {
  Owned(int64_t capacity, int64_t bucket_count)
      : records(capacity + 1), buckets(bucket_count), free(capacity), blocks(3) {
    map = {capacity,    records.data(), buckets.data(), bucket_count,
           free.data(), blocks.data(),  3,              &counters};
  }
  std::vector<Record> records;
  std::vector<Index::Bucket> buckets;
  std::vector<int32_t> free;
  std::vector<Waiting::Block> blocks;
  Counters counters{};
  Map map;
};

std::vector<int64_t> Draw(std::mt19937_64& random, int64_t capacity) {
  std::vector<int64_t> keys(random() % (2 * capacity + 2));
  for (int64_t& key : keys) key = (random() % (3 * capacity)) << (random() % 2 * 52);
  for (const int64_t edge : {INT64_MIN, INT64_MAX, int64_t{-1}}) {
    if (random() % 2) keys.push_back(edge);
  }
  return keys;
}

int64_t Stride(int64_t capacity) {
  int64_t stride = capacity / 2 + 1;
  while (std::gcd(stride, capacity) != 1) ++stride;
  return stride;
}

void AgreesWithAMap(int64_t capacity, int64_t buckets, const Policy& policy, int calls) {
  Owned owned(capacity, buckets);
  std::mt19937_64 random(capacity);
  std::map<int64_t, int64_t> key_of_row;
  for (int call = 0; call < calls; ++call) {
    const std::vector<int64_t> keys = Draw(random, capacity);
    const int64_t count = keys.size();
    std::vector<int64_t> before(count), rows(count), after(count);
    Find(owned.map, policy, keys.data(), count, 2, before.data());
    const Admission done =
        Admit(owned.map, policy, keys.data(), count, call % 3 != 2, 2, rows.data());
    Find(owned.map, policy, keys.data(), count, 2, after.data());
    for (size_t i = 0; i < done.new_rows.size(); ++i) {
      key_of_row[done.new_rows[i]] = done.new_keys[i];
    }
    for (int64_t i = 0; i < count; ++i) {
      Require(rows[i] == after[i] && (!rows[i] || key_of_row.at(rows[i]) == keys[i]), "Wrong row.");
      Require(policy.ttl || !before[i] || before[i] == rows[i], "A key in use has lost its row.");
    }
  }
  std::set<int64_t> distinct;
  for (const auto& [row, key] : key_of_row) distinct.insert(key);
  size_t entries = 0;
  for (const Index::Bucket& bucket : owned.buckets) {
    for (const uint32_t entry : bucket.entries) entries += entry != 0;
  }
  Require(entries == key_of_row.size() && entries == distinct.size(), "The index has leaked.");
}

// Weights that were set from elsewhere may hold anything.
void SurvivesJunk() {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    Owned owned(20, 3);
    for (Record& record : owned.records) record = {int64_t(random() % 60), int64_t(random())};
    for (Index::Bucket& bucket : owned.buckets) {
      for (uint32_t& entry : bucket.entries) entry = random() % 4 ? random() : 0;
      bucket.passed = random();
    }
    for (int32_t& row : owned.free) row = random() % 24 - 2;
    owned.counters.used = random() % 23, owned.counters.freed = random() % 5;
    const std::vector<int64_t> keys = Draw(random, 20);
    std::vector<int64_t> rows(keys.size());
    try {
      Admit(owned.map, {1, Evict::kLfu, 2, 0, 7}, keys.data(), keys.size(), true, 1, rows.data());
    } catch (const std::invalid_argument&) {
      continue;
    }
    for (const int64_t row : rows) Require(row >= 0 && row <= 20, "A row is out of range.");
  }
}

}  // namespace
}  // namespace tso::keys

int main() {
  using namespace tso::keys;
  for (const Evict evict : {Evict::kNone, Evict::kLru, Evict::kLfu}) {
    for (const int64_t capacity : {1, 7, 60}) {  // The last fills every slot of its index.
      for (const int64_t min_count : {1, 2, 65536}) {
        for (const int64_t ttl : {0, 2}) {
          const Policy policy{min_count, evict, ttl, ttl / 2, Stride(capacity)};
          AgreesWithAMap(capacity, (capacity + 14) / 15, policy, 60);
        }
      }
    }
    AgreesWithAMap(6000, 750, {1, evict, 0, 0, Stride(6000)}, 8);
  }
  SurvivesJunk();
  std::puts("passed");
}

// Finds the row of a key. The layout is that of tf_sparse_optim/_table/keyed/index.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "custom_ops/keys/hash.h"
#include "custom_ops/runtime/check.h"

namespace tso::keys {

constexpr char kDamaged[] = "The key map is damaged: its weights were not set together.";

struct Record {
  int64_t key, use;
};

class Index {
 public:
  static constexpr int kSlots = 15;
  struct Bucket {
    uint32_t entries[kSlots];
    uint32_t passed;
  };

  Index(Bucket* buckets, int64_t count, const Record* records, int64_t capacity)
      : buckets_(buckets),
        count_(count),
        records_(records),
        capacity_(capacity),
        row_bits_(BitLength(capacity)) {}

  // Writes each key's row, or 0. A key costs two cache misses, so many are in flight at once.
  void Find(const int64_t* keys, int64_t count, int64_t* rows) const {
    constexpr int64_t kAtOnce = 64;
    uint64_t hashes[kAtOnce];
    for (int64_t start = 0; start < count; start += kAtOnce, keys += kAtOnce, rows += kAtOnce) {
      const int64_t size = std::min(kAtOnce, count - start);
      for (int64_t i = 0; i < size; ++i) {
        hashes[i] = Mix(keys[i]);
        __builtin_prefetch(Home(hashes[i]));
      }
      for (int64_t i = 0; i < size; ++i) {
        rows[i] = Guess(*Home(hashes[i]), Tag(hashes[i]));
        __builtin_prefetch(records_ + rows[i]);
      }
      for (int64_t i = 0; i < size; ++i) {
        const bool is_sure = rows[i] ? records_[rows[i]].key == keys[i] : !Home(hashes[i])->passed;
        if (is_sure) continue;
        const uint32_t* const entry = Locate(keys[i]);
        rows[i] = entry ? Row(*entry) : 0;
      }
    }
  }

  // The keys of these rows, which the records hold. `changed` gets the buckets that were written.
  void Erase(const std::vector<int64_t>& rows, std::vector<int64_t>& changed) const {
    for (const int64_t row : rows) __builtin_prefetch(Home(Mix(records_[row].key)));
    for (const int64_t row : rows) {
      uint32_t* const entry = Locate(records_[row].key);
      Require(entry != nullptr, kDamaged);
      *entry = 0;
      for (Bucket* at = Home(Mix(records_[row].key));; at = Next(at)) {
        changed.push_back(at - buckets_);
        if (entry >= at->entries && entry < at->entries + kSlots) break;
        --at->passed;
      }
    }
  }

  // In rounds, as the TensorFlow path does, so that both fill the same slots.
  void Insert(std::vector<int64_t> rows, std::vector<int64_t>& changed) const {
    for (int64_t round = 0; !rows.empty(); ++round) {
      Require(round < count_, kDamaged);
      std::vector<int64_t> left;
      for (const int64_t row : rows) {
        const uint64_t hash = Mix(records_[row].key);
        Bucket& bucket = buckets_[(Place(hash, count_) + round) % count_];
        changed.push_back(&bucket - buckets_);
        uint32_t* const entry = std::find(bucket.entries, bucket.entries + kSlots, 0u);
        if (entry != bucket.entries + kSlots) {
          *entry = Tag(hash) | row;
        } else {
          ++bucket.passed;
          left.push_back(row);
        }
      }
      rows.swap(left);
    }
  }

 private:
  Bucket* Home(uint64_t hash) const { return buckets_ + Place(hash, count_); }
  Bucket* Next(Bucket* at) const { return at + 1 == buckets_ + count_ ? buckets_ : at + 1; }
  uint32_t Tag(uint64_t hash) const { return (hash << row_bits_) & 0x7FFFFFFF; }
  int64_t Row(uint32_t entry) const {
    return std::min<int64_t>(entry & ((1u << row_bits_) - 1), capacity_);
  }

  // The row of some entry with this tag, or 0 if there is none. It has no branch to mispredict.
  int64_t Guess(const Bucket& bucket, uint32_t tag) const {
    int32_t found = 0;
    for (int slot = 0; slot < kSlots; ++slot) {
      const int32_t rest = bucket.entries[slot] ^ tag;
      found = std::max(found, rest & -(static_cast<uint32_t>(rest) >> row_bits_ == 0));
    }
    return std::min<int64_t>(found, capacity_);
  }

  uint32_t* Locate(int64_t key) const {
    const uint64_t hash = Mix(key);
    Bucket* at = Home(hash);
    for (int64_t round = 0; round < count_; ++round, at = Next(at)) {
      for (uint32_t& entry : at->entries) {
        const bool has_tag = (entry ^ Tag(hash)) >> row_bits_ == 0;
        if (has_tag && entry != 0 && records_[Row(entry)].key == key) return &entry;
      }
      if (at->passed == 0) break;
    }
    return nullptr;
  }

  Bucket* buckets_;
  int64_t count_;
  const Record* records_;
  int64_t capacity_;
  int row_bits_;
};

}  // namespace tso::keys

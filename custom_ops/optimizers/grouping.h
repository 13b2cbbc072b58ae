// Finds the distinct ids of a batch, and where each occurs.
//
// The batch is first cut by id into parts small enough for the first-level cache. A
// row is in one part only, so threads share no row; and positions keep their order, so a row's
// gradients are added in the same order however many parts or threads there are.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace tso {

struct Ids {
  const void* data = nullptr;
  int64_t count = 0;
  bool wide = true;  // int64 rather than int32.
};

// Throws, naming `variable`, unless every id is in [0, rows).
void CheckIds(const Ids& ids, int64_t rows, const std::string& variable);

struct Occurrence {
  int64_t id;
  int64_t position;
};

class Parts {
 public:
  // Cuts `ids`, all below `rows`, into parts of about `size` occurrences: by range if that puts
  // no more than `most` in one part, and else by a hash. If there are `labels`, they take the
  // place of the positions.
  void Cut(const Ids& ids, const uint32_t* labels, int64_t rows, int64_t size, int64_t most);
  int64_t count() const { return static_cast<int64_t>(starts_.size()) - 1; }
  const Occurrence* begin(int64_t part) const { return occurrences_.get() + starts_[part]; }
  int64_t size(int64_t part) const { return starts_[part + 1] - starts_[part]; }

 private:
  template <class PartOf>
  bool CutBy(const Ids& ids, const uint32_t* labels, int64_t parts, int64_t most,
             const PartOf& part_of);

  std::unique_ptr<Occurrence[]> occurrences_;
  std::vector<int64_t> starts_{0};
};

// One part's distinct rows. Row i is ids[i], and occurs at positions[ends[i - 1] .. ends[i]).
class Groups {
 public:
  void Find(const Occurrence* occurrences, int64_t size);

  int64_t count = 0;
  std::vector<int64_t> ids;
  std::vector<uint32_t> ends, positions;

 private:
  std::vector<uint32_t> buckets_, group_of_;
};

}  // namespace tso

#include "custom_ops/slices/slices.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include "custom_ops/optimizers/narrow.h"
#include "custom_ops/runtime/check.h"
#include "custom_ops/runtime/isa.h"
#include "custom_ops/runtime/parallel.h"

namespace tso::slices {
namespace {

constexpr int kMaxPrecision = 32;
constexpr int kBlock = 1024;  // Cells whose working values stay in the first-level cache.
constexpr int64_t kTaskCells = 32 * kBlock;
constexpr int64_t kRowsAhead = 4;

using Counts = std::array<int64_t, kMaxPrecision + kOtherCounts>;

// Added to a value, it turns centred digits into plain ones.
int64_t Offset(const Format& format) {
  int64_t offset = 0;
  for (int k = 1; k < format.count(); ++k) offset += int64_t{1} << (format.digit_bits * k - 1);
  return offset;
}

bool FitsInt32(const Format& format) {
  double reach = static_cast<double>(Offset(format));
  for (int k = 0; k < format.count(); ++k) {
    reach += std::ldexp(1.0, format.bits[k] - 1 + format.digit_bits * k);
  }
  return reach < 0x1p31;
}

// Whether each byte of an update has slices of its own, in which a sum still fits a byte.
bool IsBytewise(const Format& format) {
  return (format.digit_bits == 2 || format.digit_bits == 4) &&
         format.count() * format.digit_bits % 8 == 0 &&
         *std::max_element(format.bits.begin(), format.bits.end()) < 8;
}

// Works on a run of adjacent cells, a slice at a time. V holds a cell's value. Sums are unsigned,
// so that slices filled with anything at all cause no undefined behaviour.
template <class T, class V>
class Block {
  using U = std::make_unsigned_t<V>;

 public:
  Block(const Format& format, const Job& job, Counts& counts)
      : format_(format),
        job_(job),
        counts_(counts),
        top_(format.count() - 1),
        mask_(static_cast<uint32_t>((uint64_t{1} << format.digit_bits) - 1)),
        offset_(Offset(format)),
        is_bytewise_(IsBytewise(format)),
        scale_(1 / job.unit) {}

  void Run(int64_t first, int size, const T* input, T* values) {
    first_ = first;
    size_ = size;
    std::fill_n(value_, size, U{0});
    if (job_.action == Action::kAdd) {
      job_.stochastic ? Round<true>(input) : Round<false>(input);
      Sweep<true>();
    } else {
      Sweep<false>();
    }
    if (job_.action == Action::kResolve) Resolve();
    if (job_.action == Action::kWrite && !Holds(input)) Write(input);
    const double unit = job_.unit;
    TSO_INDEPENDENT
    for (int i = 0; i < size; ++i) values[i] = static_cast<T>(static_cast<V>(value_[i]) * unit);
  }

 private:
  template <class Body>
  void EachSlice(const Body& body) {
    for (int k = 0; k <= top_; ++k) {
      if (format_.bytes(k) == 1) {
        body(k, static_cast<int8_t*>(job_.slices[k]) + first_);
      } else if (format_.bytes(k) == 2) {
        body(k, static_cast<int16_t*>(job_.slices[k]) + first_);
      } else {
        body(k, static_cast<int64_t*>(job_.slices[k]) + first_);
      }
    }
  }

  // Sums the slices into `value_`, after adding the update's digits to them if `kAdds`.
  template <bool kAdds>
  void Sweep() {
    if (!is_bytewise_) {
      EachSlice([&](int k, auto* slice) { kAdds ? Add(k, slice) : Sum(k, slice); });
    } else if (format_.digit_bits == 2) {
      for (int k = 0; k <= top_; k += 4) SweepByte<kAdds, 2>(k);
    } else {
      for (int k = 0; k <= top_; k += 2) SweepByte<kAdds, 4>(k);
    }
  }

  // `Add` or `Sum` for the slices of one byte, in 8- and 16-bit lanes.
  template <bool kAdds, int kDigitBits>
  void SweepByte(int lowest) {
    constexpr int kSlices = 8 / kDigitBits;
    const int shift = kDigitBits * lowest, size = size_;
    int8_t* slices[kSlices];
    for (int k = 0; k < kSlices; ++k) {
      slices[k] = static_cast<int8_t*>(job_.slices[lowest + k]) + first_;
    }
    if (kAdds) {
      for (int i = 0; i < size; ++i) byte_[i] = static_cast<uint8_t>(magnitude_[i] >> shift);
      for (int k = 0; k < kSlices; ++k) AddLowDigit<kDigitBits>(lowest + k, slices[k]);
    }
    TSO_INDEPENDENT
    for (int i = 0; i < size; ++i) {
      int16_t sum = 0;
      for (int k = 0; k < kSlices; ++k) {
        sum = static_cast<int16_t>(sum + slices[k][i] * (1 << kDigitBits * k));
      }
      value_[i] += static_cast<U>(sum) << shift;
    }
  }

  template <int kDigitBits>
  void AddLowDigit(int k, int8_t* slice) {
    const int8_t high = static_cast<int8_t>(format_.high(k)), low = static_cast<int8_t>(~high);
    const int size = size_;
    uint16_t clipped = 0;
    TSO_INDEPENDENT
    for (int i = 0; i < size; ++i) {
      const int8_t digit = byte_[i] & ((1 << kDigitBits) - 1);
      const int8_t sum = static_cast<int8_t>(slice[i] + ((digit ^ sign_[i]) - sign_[i]));
      const int8_t raised = sum < low ? low : sum, held = raised > high ? high : raised;
      clipped = static_cast<uint16_t>(clipped + (held != sum));
      slice[i] = held;
      byte_[i] >>= kDigitBits;
    }
    counts_[k] += clipped;
  }

  int64_t& Counter(Count which) { return counts_[top_ + 1 + which]; }

  template <class S>
  void Sum(int k, const S* slice) {
    const int shift = format_.digit_bits * k, size = size_;
    TSO_INDEPENDENT
    for (int i = 0; i < size; ++i) value_[i] += static_cast<U>(slice[i]) << shift;
  }

  template <bool kStochastic>
  void Round(const T* change) {
    const double scale = scale_, most = std::ldexp(1.0, format_.digit_bits * (top_ + 1)) - 1;
    const uint32_t key = Scramble(job_.stream) + static_cast<uint32_t>(first_);
    const int size = size_;
    int updates = 0, nans = 0;
    TSO_INDEPENDENT
    for (int i = 0; i < size; ++i) {
      const bool is_nan = change[i] != change[i];
      double units = std::abs(static_cast<double>(is_nan ? T{0} : change[i])) * scale;
      units = units < most ? units : most;
      if (kStochastic) {
        units += static_cast<int32_t>(Scramble(key + i) >> 12) * 0x1p-20 + (0x1p-21 - 0.5);
      }
      // Here doubles are 1 apart, so the addition rounds, and the low bits are the integer.
      magnitude_[i] = static_cast<uint32_t>(BitCast<uint64_t>(units + 0x1.8p52));
      updates += magnitude_[i] != 0;
      nans += is_nan;
    }
    TSO_INDEPENDENT
    for (int i = 0; i < size; ++i) sign_[i] = change[i] < 0 ? -1 : 0;
    Counter(kUpdates) += updates;
    Counter(kNans) += nans;
  }

  template <class S>
  void Add(int k, S* slice) {
    using Wide = std::conditional_t<sizeof(S) < 4, int32_t, int64_t>;
    const Wide high = static_cast<Wide>(format_.high(k)), low = -high - 1;
    const int shift = format_.digit_bits * k, size = size_;
    const uint32_t mask = mask_;
    int clipped = 0;
    TSO_INDEPENDENT
    for (int i = 0; i < size; ++i) {
      const Wide digit = static_cast<Wide>(magnitude_[i] >> shift & mask);
      const Wide sum = slice[i] + ((digit ^ sign_[i]) - sign_[i]);
      const Wide held = std::min(std::max(sum, low), high);
      clipped += held != sum;
      slice[i] = static_cast<S>(held);
      value_[i] += static_cast<U>(held) << shift;
    }
    counts_[k] += clipped;
  }

  void Resolve() {
    const V high = static_cast<V>(format_.high(top_));
    const U offset = static_cast<U>(offset_);
    const int shift = format_.digit_bits * top_, size = size_;
    int overflows = 0;
    for (int i = 0; i < size; ++i) {
      const V top = static_cast<V>(value_[i] + offset) >> shift;
      const V held = std::min(std::max(top, static_cast<V>(-high - 1)), high);
      overflows += held != top;
      value_[i] += (static_cast<U>(held) - static_cast<U>(top)) << shift;
    }
    Counter(kOverflows) += overflows;
    EachSlice([&](int k, auto* slice) { Store<false>(k, slice); });
  }

  bool Holds(const T* weights) const {
    const double unit = job_.unit;
    int differs = unit != job_.old_unit;
    for (int i = 0; i < size_; ++i) {
      differs |= weights[i] != static_cast<T>(static_cast<V>(value_[i]) * unit);
    }
    return !differs;
  }

  void Write(const T* weights) {
    const double reach = std::ldexp(1.0, format_.bits[top_] - 1 + format_.digit_bits * top_);
    const double low = std::max(-reach - offset_, -0x1p52);
    const double high = std::min(reach - 1 - offset_, 0x1p52);
    const double scale = scale_, old_unit = job_.old_unit;
    const bool same_unit = old_unit == job_.unit;
    const int size = size_;
    int nans = 0, overflows = 0;
    for (int i = 0; i < size; ++i) {
      const double old = static_cast<V>(value_[i]) * old_unit;
      const bool is_nan = weights[i] != weights[i];
      const bool is_held = is_nan | (weights[i] == static_cast<T>(old));
      const double units = std::nearbyint((is_held ? old : weights[i]) * scale);
      const double held = units > low ? (units < high ? units : high) : low;
      skip_[i] = is_held & same_unit;
      value_[i] = skip_[i] ? value_[i] : static_cast<U>(static_cast<V>(held));
      nans += is_nan;
      overflows += !skip_[i] & (held != units);
    }
    Counter(kNans) += nans;
    Counter(kOverflows) += overflows;
    EachSlice([&](int k, auto* slice) { Store<true>(k, slice); });
  }

  template <bool kSkips, class S>
  void Store(int k, S* slice) {
    const U offset = static_cast<U>(offset_), mask = k == top_ ? ~U{0} : mask_;
    const U half = k == top_ ? 0 : mask_ / 2 + 1;
    const int shift = format_.digit_bits * k, size = size_;
    TSO_INDEPENDENT
    for (int i = 0; i < size; ++i) {
      const U plain = static_cast<U>(static_cast<V>(value_[i] + offset) >> shift) & mask;
      const S digit = static_cast<S>(static_cast<V>(plain - half));
      slice[i] = kSkips && skip_[i] ? slice[i] : digit;
    }
  }

  const Format& format_;
  const Job& job_;
  Counts& counts_;
  const int top_;
  const uint32_t mask_;
  const int64_t offset_;
  const bool is_bytewise_;
  const double scale_;
  int64_t first_ = 0;
  int size_ = 0;
  alignas(64) U value_[kBlock];
  alignas(64) uint32_t magnitude_[kBlock];
  alignas(64) uint8_t byte_[kBlock];
  alignas(64) int8_t sign_[kBlock];
  alignas(64) int32_t skip_[kBlock];
};

// GCC drops the call unless it is inlined early, as the function seems to have no effect.
__attribute__((always_inline)) inline void Prefetch(const Format& format, const Job& job,
                                                    int64_t row) {
  for (int k = 0; k < format.count(); ++k) {
    const int64_t bytes = job.width * format.bytes(k);
    const char* start = static_cast<const char*>(job.slices[k]) + job.ids[row] * bytes;
    for (int64_t at = 0; at < std::min<int64_t>(bytes, 256); at += 64) {
      __builtin_prefetch(start + at);
    }
  }
}

// Does cells [at, end) of `input` and `values`.
template <class T, class V>
void RunTask(const Format& format, const Job& job, int64_t at, int64_t end, const T* input,
             T* values, Counts& counts) {
  Block<T, V> block(format, job, counts);
  while (at < end) {
    int64_t first = at, size = std::min<int64_t>(end - at, kBlock);
    if (job.ids != nullptr) {
      const int64_t row = at / job.width, column = at % job.width;
      if (row + kRowsAhead < job.rows) Prefetch(format, job, row + kRowsAhead);
      first = job.ids[row] * job.width + column;
      size = std::min(size, job.width - column);
    }
    block.Run(first, static_cast<int>(size), input == nullptr ? nullptr : input + at, values + at);
    at += size;
  }
}

}  // namespace

Format::Format(int64_t digit, const std::vector<int64_t>& widths) {
  const int64_t count = static_cast<int64_t>(widths.size());
  Require(digit >= 1 && count >= 1 && digit <= kMaxPrecision / count,
          "The digits must make from 1 to 32 bits.");
  digit_bits = static_cast<int>(digit);
  for (const int64_t width : widths) {
    Require(width >= digit && width <= 32, "A slice must have from ", digit, " to 32 bits.");
    bits.push_back(static_cast<int>(width));
  }
}

template <class T>
void Run(const Format& format, const Job& job, const T* input, T* values, int64_t* counts) {
  const int64_t cells = job.rows * job.width, tasks = (cells + kTaskCells - 1) / kTaskCells;
  const bool narrow = FitsInt32(format);
  const Isa isa = BestIsa();
  std::vector<Counts> found(tasks, Counts{});
  ParallelFor(job.threads, tasks, [&](int64_t task) {
    const int64_t at = task * kTaskCells, end = std::min(at + kTaskCells, cells);
    Vectorized(isa, [&](auto) {
      narrow ? RunTask<T, int32_t>(format, job, at, end, input, values, found[task])
             : RunTask<T, int64_t>(format, job, at, end, input, values, found[task]);
    });
  });
  for (int i = 0; i < format.count() + kOtherCounts; ++i) {
    counts[i] = 0;
    for (const Counts& each : found) counts[i] += each[i];
  }
}

template void Run(const Format&, const Job&, const float*, float*, int64_t*);
template void Run(const Format&, const Job&, const double*, double*, int64_t*);

}  // namespace tso::slices

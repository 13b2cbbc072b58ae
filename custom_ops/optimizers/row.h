// What a rule's row body sees, and how it is found.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "custom_ops/runtime/isa.h"

namespace tso {

constexpr int kMaxSlots = 5;

// One row, in the working precision. For a dense gradient and a rule without per-row state, it is
// any run of elements.
template <class T>
struct Row {
  using Real = T;
  int64_t width;
  T* w;
  const T* g;          // With duplicates summed.
  T* slot[kMaxSlots];  // `width` values each, or one for a per-row slot.
  double touches;      // Steps that have touched the row, this one included; 0 if not counted.
  bool sparse;

  // Calls body(w, g, the first kSlots slots...) on each element.
  template <int kSlots, class Body>
  void Each(Body body) const {
    Loop(body, std::make_integer_sequence<int, kSlots>());
  }

  // The mean of g**2, added in an order that no instruction set changes.
  T MeanSquare() const {
    // Vectors keep the lanes in registers: the next row cannot start on a stalled store.
    typedef T Lanes __attribute__((vector_size(8 * sizeof(T))));
    Lanes low = {}, high = {}, x;
    int64_t i = 0;
    for (; i + 16 <= width; i += 16) {
      std::memcpy(&x, g + i, sizeof x), low += x * x;
      std::memcpy(&x, g + i + 8, sizeof x), high += x * x;
    }
    if (i < width) {
      T rest[16] = {};
      std::copy(g + i, g + width, rest);
      std::memcpy(&x, rest, sizeof x), low += x * x;
      std::memcpy(&x, rest + 8, sizeof x), high += x * x;
    }
    x = low + high;
    return (((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]))) /
           static_cast<T>(width);
  }

 private:
  template <class Body, int... k>
  void Loop(Body body, std::integer_sequence<int, k...>) const {
    const Row row = *this;  // A copy, which the stores below cannot alias.
    TSO_INDEPENDENT
    for (int64_t i = 0; i < row.width; ++i) body(row.w[i], row.g[i], row.slot[k][i]...);
  }
};

// Calls body(a constant): the width if it is a usual one, whose loops are then unrolled, or else 0.
template <class T, class Body>
void WithWidth([[maybe_unused]] int64_t width, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (width == 16) return body(std::integral_constant<int, 16>());
    if (width == 32) return body(std::integral_constant<int, 32>());
    if (width == 64) return body(std::integral_constant<int, 64>());
  }
  body(std::integral_constant<int, 0>());
}

// Declares the scalars of a step that a row body takes, under the names that Python gives them.
#define TSO_PARAMETERS(...) \
  struct Parameters {       \
    double __VA_ARGS__;     \
  };                        \
  static constexpr const char* kParameters = #__VA_ARGS__

// Unlike std::max and std::clamp, these pass a NaN on, as TensorFlow's ops do.
template <class T>
T Max(T a, T b) {
  return (a > b) | (a != a) ? a : b;
}

template <class T>
T Clip(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

// The proximal step for an L1 and an L2 penalty.
template <class T>
T Shrunk(T w, T l1, T l2) {
  return (w - Clip(w, -l1, l1)) / (1 + l2);
}

// The bias correction that is left to the row: none unless rows are counted.
inline double Debias(double beta, double touches) {
  return touches > 0 ? 1 - std::pow(beta, touches) : 1;
}

template <class T>
using RowBody = void (*)(const Row<T>&, const double* parameters);

struct Rule {
  const char* name;
  std::string slots;  // A letter a slot: 'e' holds a value for each element, 'r' one for each row.
  std::vector<std::string> parameters;
  RowBody<float> single[3];  // By instruction set.
  RowBody<double> precise[3];

  template <class T>
  RowBody<T> Body(Isa isa) const {
    if constexpr (std::is_same_v<T, float>) {
      return single[static_cast<int>(isa)];
    } else {
      return precise[static_cast<int>(isa)];
    }
  }
};

// Throws if there is no such rule.
const Rule& FindRule(const std::string& name);

}  // namespace tso

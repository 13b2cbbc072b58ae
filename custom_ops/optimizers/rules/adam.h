// The row body of tf_sparse_optim/optimizers/_rules/adam.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

template <bool kAmsgrad, bool kRowwise>
struct Adam {
  TSO_PARAMETERS(alpha, beta_1, beta_2, epsilon);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T alpha = row.touches > 0 ? p.alpha * std::sqrt(Debias(p.beta_2, row.touches)) /
                                          Debias(p.beta_1, row.touches)
                                    : p.alpha;
    const T rest_1 = 1 - p.beta_1, rest_2 = 1 - p.beta_2, epsilon = p.epsilon;
    const auto root = [=](T square, T& v, auto&... peak) {
      v += (square - v) * rest_2;
      T used = v;
      ((used = peak = Max(peak, v)), ...);
      return std::sqrt(used) + epsilon;
    };
    const auto move = [=](T& w, T g, T& m, T denominator) {
      m += (g - m) * rest_1;
      w -= m * alpha / denominator;
    };
    if constexpr (kRowwise) {
      const T square = row.MeanSquare();
      const T shared =
          kAmsgrad ? root(square, *row.slot[1], *row.slot[2]) : root(square, *row.slot[1]);
      row.template Each<1>([=](T& w, T g, T& m) { move(w, g, m, shared); });
    } else {
      row.template Each<2 + kAmsgrad>(
          [=](T& w, T g, T& m, auto&... second) { move(w, g, m, root(g * g, second...)); });
    }
  }
};

}  // namespace tso::rules

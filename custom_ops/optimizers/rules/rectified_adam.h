// The row body of tf_sparse_optim/optimizers/_rules/rectified_adam.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

template <bool kBelief, bool kAmsgrad>
struct RectifiedAdam {
  TSO_PARAMETERS(alpha, root, floor, beta_1, beta_2, epsilon);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T alpha = p.alpha, root = p.root, floor = p.floor, epsilon = p.epsilon;
    const T rest_1 = 1 - p.beta_1, rest_2 = 1 - p.beta_2;
    row.template Each<2 + kAmsgrad>([=](T& w, T g, T& m, T& v, auto&... peak) {
      m += (g - m) * rest_1;
      const T surprise = kBelief ? g - m : g;
      v += (surprise * surprise - v) * rest_2;
      if (kBelief) v += epsilon;
      T used = v;
      ((used = peak = Max(peak, v)), ...);
      w -= m * alpha / (std::sqrt(used) * root + floor);
    });
  }
};

}  // namespace tso::rules

// The row body of tf_sparse_optim/optimizers/_rules/rmsprop.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

template <bool kMomentum, bool kCentered>
struct Rmsprop {
  TSO_PARAMETERS(lr, rho, momentum, epsilon);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T lr = p.lr, rho = p.rho, rest = 1 - p.rho, momentum = p.momentum, epsilon = p.epsilon;
    row.template Each<1 + kMomentum + kCentered>([=](T& w, T g, T& v, auto&... others) {
      [[maybe_unused]] T* const slot[] = {&v, &others...};
      T variance = v = rho * v + rest * (g * g);
      if constexpr (kCentered) {
        T& mean = *slot[1 + kMomentum];
        mean = rho * mean + rest * g;
        variance = Max(v - mean * mean, T(0));
      }
      T step = lr * g / std::sqrt(variance + epsilon);
      if constexpr (kMomentum) step = *slot[1] = momentum * *slot[1] + step;
      w -= step;
    });
  }
};

}  // namespace tso::rules

// The row body of tf_sparse_optim/optimizers/_rules/ftrl.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

template <bool kSquareRoot>
struct Ftrl {
  TSO_PARAMETERS(per_lr, power, l1, ridge, shrinkage);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T per_lr = p.per_lr, power = p.power, l1 = p.l1, ridge = p.ridge, shrinkage = p.shrinkage;
    const auto root = [=](T x) { return kSquareRoot ? std::sqrt(x) : std::pow(x, power); };
    row.template Each<2>([=](T& w, T g, T& sum, T& linear) {
      const T before = root(sum), after = root(sum += g * g);
      linear += g + shrinkage * w - (after - before) * per_lr * w;
      const T quadratic = after * per_lr + ridge;
      const T solved = (Clip(linear, -l1, l1) - linear) / quadratic;
      w = quadratic == 0 ? w : solved;
    });
  }
};

}  // namespace tso::rules

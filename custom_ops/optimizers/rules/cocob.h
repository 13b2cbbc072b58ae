// The row body of tf_sparse_optim/optimizers/_rules/cocob.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

struct Cocob {
  TSO_PARAMETERS(alpha);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T alpha = p.alpha;
    row.template Each<5>([=](T& w, T g, T& largest, T& sizes, T& total, T& bet, T& reward) {
      largest = Max(largest, std::abs(g)), sizes += std::abs(g), total += g;
      reward = Max(reward - g * bet, T(0));
      const T next = -total / Max(sizes + largest, alpha * largest) * (1 + reward / largest);
      w += next - bet;
      bet = next;
    });
  }
};

}  // namespace tso::rules

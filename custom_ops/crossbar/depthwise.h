// Groups of one column, as in a depthwise convolution. A panel is then 16 groups side by side, each
// with an input vector of its own.
#pragma once

#include "custom_ops/crossbar/crossbar.h"
#include "custom_ops/crossbar/panel.h"

namespace tso::crossbar {

// Windows along one line of an image. Tap t of window v starts at codes[v * step + taps[t]].
struct Line {
  const int32_t* codes;
  const int64_t* taps;
  int64_t step, count;
  int64_t first;  // The number of the first window, among all of the call.
};

// One tile of 16 groups, programmed once for many lines.
class DepthwisePanel {
 public:
  // It takes the planes that go the long way out of `panel`.
  DepthwisePanel(const Crossbar& crossbar, Isa isa, const Panel& panel);

  // totals[window][column] += the product, and `fractions` as in StreamedProduct.
  void Add(const Line& line, Total* totals, Total* fractions) const;

 private:
  const Crossbar& crossbar_;
  Isa isa_;
  Panel panel_;
  uint64_t lossy_ = 0;
  bool left_ = true;
  int64_t largest_ = 0;
  Buffer cells_;
};

}  // namespace tso::crossbar

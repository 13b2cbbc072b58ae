// How many threads this process can keep busy.
#pragma once

#include <string>

namespace tso {

// The cores that it may run on, or fewer if its control group, as in a container, has a smaller
// quota. More threads than that would spend the quota early, and stall the step until it renews.
// `root` is put before the paths under /proc and /sys.
int UsableCores(const std::string& root = "");

}  // namespace tso

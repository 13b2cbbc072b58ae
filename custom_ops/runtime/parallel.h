// A thread pool, since TensorFlow's C API does not offer its own.
//
// The caller works too, and waits only for tasks that a helper has begun. A step therefore never
// waits for a sleeping thread, which OpenMP's barriers and Eigen's queues would make it do.
#pragma once

#include <cstdint>
#include <functional>

namespace tso {

// The number of threads to use: `requested`, or for 0 UsableCores().
int ThreadCount(int64_t requested);

// Calls task(i) once for each i in [0, count), on up to `threads` threads, in no fixed order.
// An exception from a task is rethrown here. Helpers take the caller's floating-point mode
// (TensorFlow flushes denormals), so a result does not depend on which thread made it.
void ParallelFor(int threads, int64_t count, const std::function<void(int64_t)>& task);

}  // namespace tso

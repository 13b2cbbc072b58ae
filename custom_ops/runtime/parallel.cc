#include "custom_ops/runtime/parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "custom_ops/runtime/cores.h"

namespace tso {
namespace {

// Long enough to bridge the phases of one op, short enough to leave the cores to TensorFlow.
constexpr auto kSpin = std::chrono::microseconds(60);

struct Loop {
  const std::function<void(int64_t)>* task;
  int64_t count;
  int seats;  // Helpers that may still join; guarded by the pool's mutex.
  std::fenv_t float_mode;
  std::atomic<int64_t> next{0};
  std::atomic<int64_t> done{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;

  void Work() {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
      try {
        (*task)(i);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
      done.fetch_add(1, std::memory_order_release);
    }
  }
};

class Helpers {
 public:
  void Run(const std::shared_ptr<Loop>& job) {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      for (; helpers_ < job->seats; ++helpers_) std::thread([this] { Help(); }).detach();
      jobs_.push_back(job);
      for (int i = 0; i < job->seats; ++i) wake_.notify_one();
      posted_.fetch_add(1, std::memory_order_relaxed);
    }
    job->Work();
    {
      std::lock_guard<std::mutex> lock(mutex_);
      jobs_.erase(std::find(jobs_.begin(), jobs_.end(), job));
    }
    while (job->done.load(std::memory_order_acquire) < job->count) std::this_thread::yield();
  }

 private:
  std::shared_ptr<Loop> Join() {
    for (const auto& job : jobs_) {
      if (job->seats > 0 && job->next.load(std::memory_order_relaxed) < job->count) {
        --job->seats;
        return job;
      }
    }
    return nullptr;
  }

  void Help() {
    for (;;) {
      std::shared_ptr<Loop> job;
      uint64_t seen;
      {
        std::unique_lock<std::mutex> lock(mutex_);
        wake_.wait(lock, [&] { return (job = Join()) != nullptr; });
        seen = posted_.load(std::memory_order_relaxed);
      }
      std::fesetenv(&job->float_mode);
      job->Work();
      const auto until = std::chrono::steady_clock::now() + kSpin;
      while (posted_.load(std::memory_order_relaxed) == seen &&
             std::chrono::steady_clock::now() < until) {
        std::this_thread::yield();
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::shared_ptr<Loop>> jobs_;
  std::atomic<uint64_t> posted_{0};
  int helpers_ = 0;
};

}  // namespace

int ThreadCount(int64_t requested) {
  static const int cores = UsableCores();
  return requested > 0 ? static_cast<int>(std::min<int64_t>(requested, 256)) : cores;
}

void ParallelFor(int threads, int64_t count, const std::function<void(int64_t)>& task) {
  if (threads <= 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  // Never destroyed: its threads sleep on it until the process ends.
  static Helpers* const pool = new Helpers;
  const auto job = std::make_shared<Loop>();
  job->task = &task;
  job->count = count;
  job->seats = static_cast<int>(std::min<int64_t>(threads, count)) - 1;
  std::fegetenv(&job->float_mode);
  pool->Run(job);
  // Moved out, so that a helper still holding the job does not share the exception.
  if (job->failed) std::rethrow_exception(std::exception_ptr(std::move(job->error)));
}

}  // namespace tso

#include "custom_ops/optimizers/driver.h"

#include <algorithm>
#include <atomic>

#include "custom_ops/optimizers/worker.h"
#include "custom_ops/runtime/huge_pages.h"
#include "custom_ops/runtime/isa.h"
#include "custom_ops/runtime/parallel.h"

namespace tso {
namespace {

// Tuned on `python -m benchmarks shapes`.
constexpr int64_t kTaskElements = 32768;  // The work in one task,
constexpr int64_t kRowCost = 48;          // a scattered row costing this many elements extra.

// Part `begin` of a job's ids, or elements [begin, end) of its range.
struct Task {
  size_t job;
  int64_t begin, end;
  int64_t cost;
};

// A job's ids, ready for the threads.
struct Batch {
  Parts parts;
  std::unique_ptr<uint32_t[]> bag_of;
};

template <class T>
int64_t Run(const Step& step, const Job& job, const Batch& batch, const Task& task, Isa isa) {
  const Parts& parts = batch.parts;
  thread_local Scratch<T> scratch;
  int64_t skipped = 0;
  const auto sparse = [&](auto width, const auto& source) {
    Vectorized(isa, [&](auto) {
      Worker<T, width()> worker(step, job, isa, scratch);
      worker.Sparse(source, parts.begin(task.begin), parts.size(task.begin), batch.bag_of.get());
      skipped = worker.skipped();
    });
  };
  const auto serve = [&](const auto& source) {
    if (std::holds_alternative<Ids>(job.selection)) {
      return WithWidth<T>(job.storage.width, [&](auto width) { sparse(width, source); });
    }
    Vectorized(isa, [&](auto) {
      Worker<T, 0> worker(step, job, isa, scratch);
      worker.Dense(source, task.begin, task.end);
      skipped = worker.skipped();
    });
  };
  std::visit(serve, job.source);
  return skipped;
}

int64_t Cost(const Job& job) {
  if (const Ids* ids = std::get_if<Ids>(&job.selection)) {
    return ids->count * (job.storage.width + kRowCost);
  }
  const Range& range = std::get<Range>(job.selection);
  return (range.last - range.first) * job.storage.width;
}

void Cut(const Job& job, int threads, Batch& batch) {
  const Storage& storage = job.storage;
  const Ids& ids = std::get<Ids>(job.selection);
  CheckIds(ids, storage.rows, *storage.name);
  // Parts grow with a huge batch, as cutting slows down when it writes to too many at once.
  const int64_t size =
      std::max<int64_t>({2 * kTaskElements / (storage.width + kRowCost), 64, ids.count / 512});
  const int64_t most = std::max(2 * size, ids.count / (2 * std::max(threads, 1)));
  const uint32_t* labels = nullptr;
  if (const auto* pooled = std::get_if<PooledGradient>(&job.source)) {
    const Bags& bags = pooled->bags;
    batch.bag_of.reset(new uint32_t[ids.count]);
    for (int64_t bag = 0; bag < bags.count; ++bag) {
      std::fill(&batch.bag_of[bags.Begin(bag)], &batch.bag_of[bags.Begin(bag + 1)], bag);
    }
    if (!bags.weights) labels = batch.bag_of.get();  // Only a weight needs the id's position.
  }
  batch.parts.Cut(ids, labels, storage.rows, size, most);
}

std::vector<Task> Tasks(const std::vector<Job>& jobs, const std::vector<Batch>& batches) {
  std::vector<Task> tasks;
  for (size_t j = 0; j < jobs.size(); ++j) {
    const int64_t width = jobs[j].storage.width;
    if (const Range* range = std::get_if<Range>(&jobs[j].selection)) {
      for (int64_t at = range->first * width; at < range->last * width; at += kTaskElements) {
        const int64_t size = std::min(kTaskElements, range->last * width - at);
        tasks.push_back({j, at, at + size, size});
      }
    } else if (width > 0) {
      PrepareMemory(jobs[j].storage);
      for (int64_t part = 0; part < batches[j].parts.count(); ++part) {
        const int64_t size = batches[j].parts.size(part);
        if (size > 0) tasks.push_back({j, part, 0, size * (width + kRowCost)});
      }
    }
  }
  // The part with a hot row starts first, so that the others fill the time that it takes.
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const Task& a, const Task& b) { return a.cost > b.cost; });
  return tasks;
}

}  // namespace

void PrepareMemory(const Storage& storage) {
  for (int a = 0; a < storage.array_count; ++a) {
    const Array& array = storage.arrays[a];
    const size_t size = array.encoding != Encoding::kWorking ? 2 : storage.precise ? 8 : 4;
    PreferHugePages(array.data, size * storage.rows * (array.per_row ? 1 : storage.width));
  }
  if (storage.touches) PreferHugePages(storage.touches, sizeof(int64_t) * storage.rows);
  if (storage.ledger) PreferHugePages(storage.ledger->stamps, sizeof(int64_t) * storage.rows);
}

int64_t Apply(const Step& step, const std::vector<Job>& jobs) {
  int64_t work = 0;
  std::vector<size_t> sparse;
  for (size_t j = 0; j < jobs.size(); ++j) {
    if (std::holds_alternative<Ids>(jobs[j].selection)) sparse.push_back(j);
    work += Cost(jobs[j]);
  }
  // Waking a thread costs more than a small step does.
  const int threads = static_cast<int>(std::min<int64_t>(step.threads, work / kTaskElements / 2));

  std::vector<Batch> batches(jobs.size());
  std::sort(sparse.begin(), sparse.end(),
            [&](size_t a, size_t b) { return Cost(jobs[a]) > Cost(jobs[b]); });
  ParallelFor(threads, sparse.size(),
              [&](int64_t i) { Cut(jobs[sparse[i]], threads, batches[sparse[i]]); });

  const std::vector<Task> tasks = Tasks(jobs, batches);
  const Isa isa = BestIsa();
  std::atomic<int64_t> skipped{0};
  ParallelFor(threads, tasks.size(), [&](int64_t i) {
    const Job& job = jobs[tasks[i].job];
    const auto run = job.storage.precise ? Run<double> : Run<float>;
    if (const int64_t count = run(step, job, batches[tasks[i].job], tasks[i], isa))
      skipped += count;
  });
  return skipped;
}

}  // namespace tso

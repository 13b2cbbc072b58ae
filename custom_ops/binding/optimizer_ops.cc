// One step of a rule on many variables.
#include "custom_ops/binding/reader.h"

namespace tso::binding {
namespace {

// `state` is each variable, its slots and, if `counted`, its touches. `ids` has an entry for each
// variable, or none if the gradients are dense.
class ApplyOp {
 public:
  explicit ApplyOp(const Attributes& attributes)
      : step_(attributes),
        variables_(attributes.Int("N")),
        counted_(attributes.Bool("counted")),
        names_(attributes.Strings("names")),
        decays_(attributes.Ints("decays")),
        pooling_(attributes.Ints("pooling")),
        pooled_(attributes.Int("P")) {
    Require(decays_.size() == names_.size() && pooling_.size() == names_.size(),
            "`names`, `decays` and `pooling` must have one length.");
  }

  void Compute(Context& context) const {
    const int count = static_cast<int>(names_.size());
    const int given = context.inputs() - variables_ - 1 - 2 * pooled_;
    const bool sparse = given == 2 * count;
    Require(sparse || given == count,
            "The op needs a gradient for each variable, and ids for each or for none.");
    Reader reader(context, variables_, sparse ? Access::kSparse : Access::kDense);
    const StepReader::Values values = step_.Read(reader);
    const auto gradients = reader.Inputs(count), ids = reader.Inputs(sparse ? count : 0);
    const auto splits = reader.Inputs(pooled_), weights = reader.Inputs(pooled_);
    std::vector<Job> jobs;
    for (int i = 0, p = 0; i < count; ++i) {
      Table table = reader.State(names_[i], step_.rule().slots);
      if (counted_) table.storage.touches = reader.Counters(table.storage.rows, names_[i]);
      const double decay = decays_[i] ? values.decay : 0;
      if (pooling_[i] == kUnpooled) {
        jobs.push_back(table.GradientJob(*gradients[i], sparse ? ids[i] : nullptr, decay));
        continue;
      }
      Require(sparse && p < pooled_, "A pooled gradient needs ids, splits and weights.");
      const bool skips_zero = pooling_[i] == kPooledSkippingZero;
      const Bags bags = table.InBags(*ids[i], *splits[p], *weights[p], skips_zero, names_[i]);
      jobs.push_back(table.PooledJob(*gradients[i], bags, decay));
      ++p;
    }
    reader.Finish();
    const Tensor skipped = context.Output(0, {});
    *skipped.data<int64_t>() = Apply(values.step, jobs);
  }

 private:
  StepReader step_;
  int variables_;
  bool counted_;
  std::vector<std::string> names_;
  std::vector<int64_t> decays_, pooling_;
  int pooled_;
};

const Registration<ApplyOp> kApply({
    "TsoApply",
    {"state: N * resource", "scalars: double", "gradients: G", "ids: I", "splits: P * int64",
     "weights: W"},
    {"skipped: int64"},
    {"N: int >= 1", "G: list({float, double})", "I: list({int32, int64}) >= 0", "P: int >= 0",
     "W: list({float, double}) >= 0", "pooling: list(int)", "rule: string",
     "scalar_names: list(string)", "names: list(string)", "decays: list(int)", "counted: bool",
     "skip_nonfinite: bool", "threads: int"},
    /*stateful=*/true,
});

}  // namespace
}  // namespace tso::binding

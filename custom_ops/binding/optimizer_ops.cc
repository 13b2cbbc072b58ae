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
        decays_(attributes.Ints("decays")) {
    Require(decays_.size() == names_.size(), "`names` and `decays` must have one length.");
  }

  void Compute(Context& context) const {
    const int count = static_cast<int>(names_.size());
    const bool sparse = context.inputs() == variables_ + 1 + 2 * count;
    Require(sparse || context.inputs() == variables_ + 1 + count,
            "The op needs a gradient for each variable, and ids for each or for none.");
    Reader reader(context, variables_, sparse);
    const StepReader::Values values = step_.Read(reader);
    std::vector<const Tensor*> gradients;
    for (int i = 0; i < count; ++i) gradients.push_back(&reader.Input());
    std::vector<Job> jobs;
    for (int i = 0; i < count; ++i) {
      Table table = reader.State(names_[i], step_.rule().slots);
      if (counted_) table.storage.touches = reader.Counters(table.storage.rows, names_[i]);
      const Tensor* const ids = sparse ? &reader.Input() : nullptr;
      jobs.push_back(table.GradientJob(*gradients[i], ids, decays_[i] ? values.decay : 0));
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
  std::vector<int64_t> decays_;
};

const Registration<ApplyOp> kApply({
    "TsoApply",
    {"state: N * resource", "scalars: double", "gradients: G", "ids: I"},
    {"skipped: int64"},
    {"N: int >= 1", "G: list({float, double})", "I: list({int32, int64}) >= 0", "rule: string",
     "scalar_names: list(string)", "names: list(string)", "decays: list(int)", "counted: bool",
     "skip_nonfinite: bool", "threads: int"},
    /*stateful=*/true,
});

}  // namespace
}  // namespace tso::binding

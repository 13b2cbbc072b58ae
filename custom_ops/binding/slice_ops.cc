// Binds the sliced weights' kernel to TensorFlow, and vouches for every size that it is given.
#include <algorithm>
#include <string>
#include <vector>

#include "custom_ops/binding/op.h"
#include "custom_ops/optimizers/grouping.h"
#include "custom_ops/runtime/huge_pages.h"
#include "custom_ops/runtime/parallel.h"
#include "custom_ops/slices/slices.h"

namespace tso::binding {
namespace {

using slices::Action;

Action FindAction(const std::string& name) {
  if (name == "read") return Action::kRead;
  if (name == "add") return Action::kAdd;
  if (name == "resolve") return Action::kResolve;
  Require(name == "write", "There is no action '", name, "'.");
  return Action::kWrite;
}

// Acts on the rows `ids` of the slices, or without ids on all. Only "add" and "write" read `input`.
class SlicesOp {
 public:
  explicit SlicesOp(const Attributes& attributes)
      : format_(attributes.Int("digit_bits"), attributes.Ints("slice_bits")),
        name_(attributes.String("variable")),
        sparse_(attributes.Int("M") > 0) {
    Require(attributes.Int("N") == format_.count(), "`slice_bits` must have a width a slice.");
    job_.action = FindAction(attributes.String("action"));
    job_.stochastic = attributes.Bool("stochastic");
    job_.threads = ThreadCount(attributes.Int("threads"));
  }

  void Compute(Context& context) const {
    const int count = format_.count();
    slices::Job job = job_;
    std::vector<Tensor> held = context.LockVariables(count, Access::kSparse);
    for (int k = 0; k < count; ++k) {
      const Tensor& slice = held[k];
      const int bytes = format_.bytes(k);
      Require(slice.type() == (bytes == 1   ? TF_INT8
                               : bytes == 2 ? TF_INT16
                                            : TF_INT64) &&
                  slice.shape() == held[0].shape(),
              "Slice ", k, " of '", name_, "' has the wrong type or shape.");
      Require(slice.size() == 0 ||
                  std::count(job.slices.begin(), job.slices.end(), slice.data<void>()) == 0,
              "The op was given one slice twice.");
      job.slices.push_back(slice.data<void>());
      if (sparse_) PreferHugePages(slice.data<void>(), slice.bytes());
    }
    std::vector<int64_t> shape = held[0].shape();
    job.rows = shape.empty() ? 1 : shape[0];
    job.width = job.rows > 0 ? held[0].size() / job.rows : 0;
    if (sparse_) {
      const Tensor& ids = held.emplace_back(context.Input(count + 4));
      Require(!shape.empty() && ids.rank() == 1, "Ids must be a vector of rows of '", name_, "'.");
      CheckIds({ids.data<void>(), ids.size(), true}, job.rows, name_);
      job.ids = ids.data<int64_t>();
      job.rows = shape[0] = ids.size();
    }
    job.unit = Scalar<double>(context, count + 1);
    job.old_unit = Scalar<double>(context, count + 2);
    job.stream = static_cast<uint32_t>(Scalar<int64_t>(context, count + 3));

    const Tensor input = context.Input(count);
    const bool reads = job.action == Action::kAdd || job.action == Action::kWrite;
    if (reads && input.shape() != shape) {
      Refuse("The values for '", name_, "' must have shape ", ShapeText(shape), ", got ",
             input.ShapeText(), ".");
    }
    const Tensor values = context.Output(0, shape);
    const Tensor counts = context.Output(1, {count + slices::kOtherCounts});
    const auto run = [&](auto* output) {
      const auto* given = reads ? static_cast<decltype(output)>(input.data<void>()) : nullptr;
      slices::Run(format_, job, given, output, counts.data<int64_t>());
    };
    input.type() == TF_DOUBLE ? run(values.data<double>()) : run(values.data<float>());
  }

 private:
  template <class T>
  static T Scalar(const Context& context, int index) {
    const Tensor tensor = context.Input(index);
    Require(tensor.size() == 1, "Input ", index, " must be one number.");
    return *tensor.data<T>();
  }

  slices::Format format_;
  std::string name_;
  bool sparse_;
  slices::Job job_;
};

const Registration<SlicesOp> kSlices({
    "TsoSlices",
    {"slices: N * resource", "input: T", "unit: double", "old_unit: double", "stream: int64",
     "ids: M * int64"},
    {"values: T", "counts: int64"},
    {"N: int >= 1", "M: int >= 0", "T: {float, double}", "action: string", "digit_bits: int",
     "slice_bits: list(int)", "stochastic: bool", "variable: string", "threads: int"},
    /*stateful=*/true,
});

}  // namespace
}  // namespace tso::binding

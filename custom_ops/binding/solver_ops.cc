#include <algorithm>

#include "custom_ops/binding/op.h"
#include "custom_ops/solvers/kmeans.h"
#include "custom_ops/solvers/sdca.h"

namespace tso::binding {
namespace {

class SdcaSweep {
 public:
  explicit SdcaSweep(const Attributes& attributes)
      : loss_(solvers::LossNamed(attributes.String("loss"))) {}

  void Compute(Context& context) const {
    const Tensor sums = context.Input(0), duals = context.Input(1), order = context.Input(2);
    const Tensor dense = context.Input(3), splits = context.Input(4), columns = context.Input(5);
    const Tensor values = context.Input(6), labels = context.Input(7), weights = context.Input(8);
    const Tensor curvatures = context.Input(9), scalars = context.Input(10);
    const int64_t examples = duals.size();
    Require(dense.rank() == 2 && dense.dim(0) == examples, "`dense` must be a matrix of ", examples,
            " rows, got ", dense.ShapeText());
    Require(splits.size() == examples + 1 && labels.size() == examples &&
                weights.size() == examples && curvatures.size() == examples,
            "The inputs disagree on the number of examples.");
    Require(columns.size() == values.size(), "`columns` and `values` differ in size.");
    Require(scalars.size() == 3, "`scalars` must be l1, l2 and the stretch.");

    const Tensor new_sums = context.Output(0, {sums.size()});
    const Tensor new_duals = context.Output(1, {examples});
    std::copy_n(sums.data<double>(), sums.size(), new_sums.data<double>());
    std::copy_n(duals.data<double>(), examples, new_duals.data<double>());
    const solvers::Batch batch{examples,
                               sums.size(),
                               dense.dim(1),
                               values.size(),
                               dense.data<double>(),
                               splits.data<int64_t>(),
                               columns.data<int32_t>(),
                               values.data<double>(),
                               labels.data<double>(),
                               weights.data<double>(),
                               curvatures.data<double>()};
    const double* scalar = scalars.data<double>();
    solvers::Sweep(batch, {loss_, scalar[0], scalar[1], scalar[2]}, order.data<int32_t>(),
                   order.size(), new_sums.data<double>(), new_duals.data<double>());
  }

 private:
  solvers::Loss loss_;
};

const Registration<SdcaSweep> kSdcaSweep({"TsoSdcaSweep",
                                          {"sums: double", "duals: double", "order: int32",
                                           "dense: double", "splits: int64", "columns: int32",
                                           "values: double", "labels: double", "weights: double",
                                           "curvatures: double", "scalars: double"},
                                          {"new_sums: double", "new_duals: double"},
                                          {"loss: string"}});

// ResourceScatterNdAdd for a float64 vector. TensorFlow's waits out each cache miss in turn, which
// in a large model takes as long as the rest of an SDCA step.
class AddAt {
 public:
  explicit AddAt(const Attributes&) {}

  void Compute(Context& context) const {
    const Tensor indices = context.Input(1), updates = context.Input(2);
    const Tensor vector = std::move(context.LockVariables(1, Access::kSparse)[0]);
    Require(vector.type() == TF_DOUBLE && vector.rank() == 1, "`ref` must be a float64 vector.");
    Require(indices.size() == updates.size(), "`indices` and `updates` differ in size.");
    solvers::AddAt(indices.data<int64_t>(), updates.data<double>(), indices.size(),
                   vector.data<double>(), vector.size());
  }
};

const Registration<AddAt> kAddAt(
    {"TsoAddAt", {"ref: resource", "indices: int64", "updates: double"}, {}, {}, true});

class SumOffsets {
 public:
  explicit SumOffsets(const Attributes&) {}

  void Compute(Context& context) const {
    const Tensor points = context.Input(0), centers = context.Input(1), labels = context.Input(2);
    Require(points.rank() == 2 && centers.rank() == 2 && points.dim(1) == centers.dim(1) &&
                labels.size() == points.dim(0),
            "The shapes of points, centres and labels disagree: ", points.ShapeText(), ", ",
            centers.ShapeText(), ", ", labels.ShapeText());
    const Tensor distances = context.Output(0, {labels.size()});
    const Tensor totals = context.Output(1, centers.shape());
    const auto run = [&](auto zero) {
      using T = decltype(zero);
      solvers::SumOffsets(points.data<T>(), labels.data<int64_t>(), labels.size(),
                          centers.data<T>(), centers.dim(0), centers.dim(1), distances.data<T>(),
                          totals.data<T>());
    };
    points.type() == TF_FLOAT ? run(0.0f) : run(0.0);
  }
};

const Registration<SumOffsets> kSumOffsets({"TsoSumOffsets",
                                            {"points: T", "centers: T", "labels: int64"},
                                            {"distances: T", "totals: T"},
                                            {"T: {float, double}"}});

}  // namespace
}  // namespace tso::binding

// Turns an op's tensors into the driver's types, and vouches for every size.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "custom_ops/binding/op.h"
#include "custom_ops/optimizers/driver.h"

namespace tso::binding {

// A variable's storage, and the tensor from which it came.
struct Table {
  Storage storage;
  const Tensor* weights;

  Range All() const { return {0, storage.rows}; }
  Ids Some(const Tensor& ids) const;

  // The shape of all rows or, with `ids`, of a row for each.
  std::vector<int64_t> ShapeOfRows(const Tensor* ids) const;
  Job GradientJob(const Tensor& gradient, const Tensor* ids, double decay) const;

  // Without `splits`, each row of a matrix of ids is a bag, or each id of a vector. An empty
  // `splits` or `weights` is none. Errors give `name`.
  Bags InBags(const Tensor& ids, const Tensor& splits, const Tensor& weights, bool skips_zero,
              const std::string& name) const;
  Job PooledJob(const Tensor& gradient, const Bags& bags, double decay) const;

 private:
  void CheckGradient(const Tensor& gradient, const std::vector<int64_t>& shape) const;
};

// Hands out the op's locked variables, and then its other inputs, each in order.
class Reader {
 public:
  Reader(Context& context, int variables, Access access);

  const Tensor& Variable();
  const Tensor& Input();
  std::vector<const Tensor*> Inputs(size_t count);
  const double* Doubles(int64_t count);
  int64_t* Counters(int64_t count, const std::string& name);

  // A variable and its slots, one for each letter of `slots`.
  Table State(const std::string& name, const std::string& slots);

  // The same, with the five variables of its ledger.
  Table ExactState(const std::string& name, int64_t slots, int64_t mover, int64_t scale,
                   Ledger& ledger);

  // Call it before writing.
  void Finish() const;

 private:
  Context& context_;
  std::vector<Tensor> variables_;
  std::deque<Tensor> inputs_;
  size_t next_ = 0;
};

// The `pooling` attribute: whether a gradient has a row for each bag rather than for each id. Each
// that does has an entry in the `splits` and `weights` inputs.
enum Pooling { kUnpooled, kPooled, kPooledSkippingZero };

// A step's rule. The `scalars` input has a number for each of the `scalar_names` attribute.
class StepReader {
 public:
  explicit StepReader(const Attributes& attributes);

  // `step` points into `parameters`.
  struct Values {
    Step step;
    double decay;
    std::vector<double> parameters;
  };
  Values Read(Reader& reader) const;
  const Rule& rule() const { return *step_.rule; }

 private:
  Step step_;
  size_t count_, number_, decay_;
  std::vector<size_t> places_;
};

}  // namespace tso::binding

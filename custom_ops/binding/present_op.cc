// The op by which a chief learns whether another task can run all kernels of the library.
#include "custom_ops/binding/op.h"
#include "custom_ops/binding/variables.h"

namespace tso::binding {
namespace {

struct PresentOp {
  explicit PresentOp(const Attributes&) {}
  void Compute(Context& context) const {
    *context.Output(0, {}).data<int64_t>() = FindVariableAccess() != nullptr;
  }
};

const Registration<PresentOp> kPresent({
    "TsoPresent", {}, {"present: int64"}, {}, /*stateful=*/true,
});

}  // namespace
}  // namespace tso::binding

#include "custom_ops/binding/variables.h"

#include <atomic>
#include <cstring>
#include <numeric>
#include <vector>

#include "custom_ops/binding/op.h"

// Null where TensorFlow lacks them, so that the library still loads.
#pragma weak TF_MaybeLockVariableInputMutexesInOrder
#pragma weak TF_ReleaseVariableInputLockHolder
#pragma weak TF_GetInputTensorFromVariable

namespace tso::binding {
namespace {

// TensorFlow calls this when a variable's buffer is shared, and hands over both tensors.
void CopyBuffer(TF_OpKernelContext*, TF_Tensor* source, TF_Tensor* target) {
  const Tensor from(source), to(target);
  if (from.bytes() > 0 && from.data<char>() != nullptr) {
    std::memcpy(to.data<char>(), from.data<char>(), from.bytes());
  }
}

void* Lock(TF_OpKernelContext* context, int count, Access access, TF_Tensor** buffers,
           TF_Status* status) {
  const bool sparse = access != Access::kDense, exclusive = access != Access::kRead;
  std::vector<int> inputs(count);
  std::iota(inputs.begin(), inputs.end(), 0);
  TF_VariableInputLockHolder* holder = nullptr;
  TF_MaybeLockVariableInputMutexesInOrder(context, exclusive, sparse, inputs.data(), inputs.size(),
                                          CopyBuffer, &holder, status);
  for (int i = 0; i < count && TF_GetCode(status) == TF_OK; ++i) {
    TF_GetInputTensorFromVariable(context, i, /*lock_held=*/true, /*isVariantType=*/false, sparse,
                                  CopyBuffer, &buffers[i], status);
  }
  return holder;
}

void Unlock(void* holder) {
  if (holder) TF_ReleaseVariableInputLockHolder(static_cast<TF_VariableInputLockHolder*>(holder));
}

std::atomic<const VariableAccess*> bridge{nullptr};

}  // namespace

const VariableAccess* FindVariableAccess() {
  static constexpr VariableAccess kOwn{Lock, Unlock};
  const bool has_all = TF_MaybeLockVariableInputMutexesInOrder &&
                       TF_ReleaseVariableInputLockHolder && TF_GetInputTensorFromVariable;
  return has_all ? &kOwn : bridge.load();
}

// For tf_sparse_optim/native/_library.py.
extern "C" __attribute__((visibility("default"))) bool tso_reaches_variables() {
  return FindVariableAccess() != nullptr;
}

extern "C" __attribute__((visibility("default"))) void tso_use_bridge(
    decltype(VariableAccess::lock) lock, decltype(VariableAccess::unlock) unlock) {
  bridge = new VariableAccess{lock, unlock};
}

}  // namespace tso::binding

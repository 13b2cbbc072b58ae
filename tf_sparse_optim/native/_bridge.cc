// Reaches variables in the TensorFlow wheels whose C API cannot (tensorflow/tensorflow#126374).
//
// It uses the C++ API, so _bridge.py compiles it against the installed TensorFlow. The contract of
// both functions is in custom_ops/binding/variables.h.
#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "tensorflow/c/tf_status.h"
#include "tensorflow/c/tf_tensor_helper.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace {

using tensorflow::Tensor;
using tensorflow::Var;

enum class Access : int { kDense, kSparse, kRead };

struct Locked {
  std::vector<tensorflow::core::RefCountPtr<Var>> variables;
  std::vector<tensorflow::mutex_lock> locks;  // After those, so that they are released first.
  std::vector<tensorflow::tf_shared_lock> shared_locks;
};

absl::Status Unshare(tensorflow::OpKernelContext* context, Tensor& buffer) {
  if (buffer.NumElements() == 0 || buffer.RefCountIsOne()) return absl::OkStatus();
  if (!tensorflow::DataTypeCanUseMemcpy(buffer.dtype())) {
    return absl::InvalidArgumentError("A variable does not hold numbers.");
  }
  Tensor copy;
  TF_RETURN_IF_ERROR(context->allocate_temp(buffer.dtype(), buffer.shape(), &copy));
  std::memcpy(copy.data(), buffer.data(), buffer.TotalBytes());
  buffer = copy;
  return absl::OkStatus();
}

absl::Status Lock(tensorflow::OpKernelContext* context, int count, Access access, Locked& locked,
                  TF_Tensor** buffers) {
  std::vector<decltype(locked.variables[0]->mu())> mutexes;
  for (int i = 0; i < count; ++i) {
    auto& variable = locked.variables.emplace_back();
    tensorflow::ResourceHandle handle;
    TF_RETURN_IF_ERROR(tensorflow::HandleFromInput(context, i, &handle));
    TF_RETURN_IF_ERROR(tensorflow::LookupResource(context, handle, &variable));
    mutexes.push_back(variable->mu());
  }
  // Each once and by address, as TensorFlow's own kernels take them.
  std::sort(mutexes.begin(), mutexes.end());
  mutexes.erase(std::unique(mutexes.begin(), mutexes.end()), mutexes.end());
  locked.locks.reserve(mutexes.size());
  locked.shared_locks.reserve(mutexes.size());
  for (auto* mutex : mutexes) {
    if (access == Access::kRead) {
      locked.shared_locks.emplace_back(*mutex);
    } else {
      locked.locks.emplace_back(*mutex);
    }
  }

  // All are unshared first, since a buffer that is handed out counts as shared.
  for (const auto& variable : locked.variables) {
    if (!variable->is_initialized) {
      return absl::FailedPreconditionError("A variable is not initialized.");
    }
    if (access == Access::kRead) continue;
    TF_RETURN_IF_ERROR(Unshare(context, *variable->tensor()));
    if (access == Access::kSparse) variable->copy_on_read_mode.store(true);
  }
  absl::Status status;
  for (int i = 0; i < count && status.ok(); ++i) {
    buffers[i] = tensorflow::TF_TensorFromTensor(*locked.variables[i]->tensor(), &status);
  }
  return status;
}

}  // namespace

extern "C" void* tso_lock_variables(tensorflow::OpKernelContext* context, int count, Access access,
                                    TF_Tensor** buffers, TF_Status* status) {
  auto locked = std::make_unique<Locked>();
  const absl::Status result = Lock(context, count, access, *locked, buffers);
  TF_SetStatus(status, static_cast<TF_Code>(result.code()), std::string(result.message()).c_str());
  return locked.release();
}

extern "C" void tso_unlock_variables(void* locked) { delete static_cast<Locked*>(locked); }

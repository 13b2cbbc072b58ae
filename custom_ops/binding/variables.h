// How an op reaches the buffers of its variables: through TensorFlow's C API or, in the wheels that
// lack that part of it, through the bridge in tf_sparse_optim/native/_bridge.cc.
#pragma once

#include "custom_ops/binding/c_api.h"

namespace tso::binding {

struct VariableAccess {
  // Locks the variables that are inputs [0, count), and gives the caller their buffers, which no
  // earlier read shares. The result must go to `unlock`, also if `status` tells of a failure.
  void* (*lock)(TF_OpKernelContext*, int count, bool sparse, TF_Tensor** buffers,
                TF_Status* status);
  void (*unlock)(void*);
};

// Null while there is neither way.
const VariableAccess* FindVariableAccess();

}  // namespace tso::binding

// A small C++ face on TensorFlow's C API. Only files in this folder know of TensorFlow.
//
// An op is a class with a constructor from Attributes and `void Compute(Context&) const`,
// registered by a static `Registration<Op>`. Either may throw. Outputs have unknown static shapes,
// which the Python caller sets.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "custom_ops/binding/variables.h"
#include "custom_ops/runtime/check.h"

namespace tso::binding {

class Status {
 public:
  Status() : status_(TF_NewStatus(), TF_DeleteStatus) {}
  TF_Status* get() const { return status_.get(); }
  void Check() const { Require(TF_GetCode(get()) == TF_OK, TF_Message(get())); }

 private:
  std::unique_ptr<TF_Status, void (*)(TF_Status*)> status_;
};

std::string ShapeText(const std::vector<int64_t>& shape);

class Tensor {
 public:
  explicit Tensor(TF_Tensor* owned) : tensor_(owned, TF_DeleteTensor) {}
  TF_DataType type() const { return TF_TensorType(tensor_.get()); }
  int rank() const { return TF_NumDims(tensor_.get()); }
  int64_t dim(int axis) const { return TF_Dim(tensor_.get(), axis); }
  int64_t size() const { return TF_TensorElementCount(tensor_.get()); }
  size_t bytes() const { return TF_TensorByteSize(tensor_.get()); }
  std::vector<int64_t> shape() const;
  std::string ShapeText() const { return binding::ShapeText(shape()); }

  // Unchecked: a variable's type is not in the op's signature, so check type() first.
  template <class T>
  T* data() const {
    return static_cast<T*>(TF_TensorData(tensor_.get()));
  }

 private:
  std::unique_ptr<TF_Tensor, void (*)(TF_Tensor*)> tensor_;
};

class Attributes {
 public:
  explicit Attributes(TF_OpKernelConstruction* context) : context_(context) {}
  int64_t Int(const char* name) const;
  float Float(const char* name) const;
  bool Bool(const char* name) const;
  std::string String(const char* name) const;
  std::vector<int64_t> Ints(const char* name) const;
  std::vector<std::string> Strings(const char* name) const;

 private:
  TF_OpKernelConstruction* context_;
  Status status_;
};

class Context {
 public:
  explicit Context(TF_OpKernelContext* context) : context_(context) {}
  Context(const Context&) = delete;
  ~Context();

  int inputs() const { return TF_NumInputs(context_); }
  Tensor Input(int index) const;
  Tensor Output(int index, const std::vector<int64_t>& shape) const;

  // Locks the variables that are inputs [0, count) until Compute returns. Call it once.
  std::vector<Tensor> LockVariables(int count, Access access);

 private:
  TF_OpKernelContext* context_;
  void* lock_ = nullptr;
  Status status_;
};

struct Signature {
  const char* name;
  std::initializer_list<const char*> inputs, outputs, attributes;
  bool stateful = false;
};

namespace internal {
void Register(const Signature& signature, void* (*create)(TF_OpKernelConstruction*),
              void (*compute)(void*, TF_OpKernelContext*), void (*destroy)(void*));

// Runs `body`; returns false, with the cause in `status`, if it threw.
bool Guarded(const Status& status, const std::function<void()>& body);
}  // namespace internal

template <class Op>
struct Registration {
  explicit Registration(const Signature& signature) {
    internal::Register(signature, Create, Compute, [](void* op) { delete static_cast<Op*>(op); });
  }

  static void* Create(TF_OpKernelConstruction* construction) {
    Op* op = nullptr;
    const Status status;
    if (!internal::Guarded(status, [&] { op = new Op(Attributes(construction)); })) {
      TF_OpKernelConstruction_Failure(construction, status.get());
    }
    return op;
  }

  static void Compute(void* op, TF_OpKernelContext* raw) {
    const Status status;
    const auto body = [&] {
      Context context(raw);
      static_cast<const Op*>(op)->Compute(context);
    };
    if (!internal::Guarded(status, body)) TF_OpKernelContext_Failure(raw, status.get());
  }
};

}  // namespace tso::binding

#include "custom_ops/binding/op.h"

#include <cstdio>
#include <new>
#include <utility>

namespace tso::binding {

std::vector<int64_t> Tensor::shape() const {
  std::vector<int64_t> dims(rank());
  for (int axis = 0; axis < rank(); ++axis) dims[axis] = dim(axis);
  return dims;
}

std::string ShapeText(const std::vector<int64_t>& shape) {
  std::string text = "[";
  for (const int64_t dim : shape) text += (text.size() > 1 ? ", " : "") + std::to_string(dim);
  return text + "]";
}

int64_t Attributes::Int(const char* name) const {
  int64_t value = 0;
  TF_OpKernelConstruction_GetAttrInt64(context_, name, &value, status_.get());
  status_.Check();
  return value;
}

float Attributes::Float(const char* name) const {
  float value = 0;
  TF_OpKernelConstruction_GetAttrFloat(context_, name, &value, status_.get());
  status_.Check();
  return value;
}

bool Attributes::Bool(const char* name) const {
  unsigned char value = 0;
  TF_OpKernelConstruction_GetAttrBool(context_, name, &value, status_.get());
  status_.Check();
  return value != 0;
}

std::string Attributes::String(const char* name) const {
  int32_t count = 0, bytes = 0;
  TF_OpKernelConstruction_GetAttrSize(context_, name, &count, &bytes, status_.get());
  status_.Check();
  std::string value(bytes, '\0');
  TF_OpKernelConstruction_GetAttrString(context_, name, value.data(), value.size(), status_.get());
  status_.Check();
  return value;
}

std::vector<int64_t> Attributes::Ints(const char* name) const {
  int32_t count = 0, bytes = 0;
  TF_OpKernelConstruction_GetAttrSize(context_, name, &count, &bytes, status_.get());
  status_.Check();
  if (count <= 0) return {};
  std::vector<int64_t> values(count);
  TF_OpKernelConstruction_GetAttrInt64List(context_, name, values.data(), count, status_.get());
  status_.Check();
  return values;
}

std::vector<std::string> Attributes::Strings(const char* name) const {
  int32_t count = 0, bytes = 0;
  TF_OpKernelConstruction_GetAttrSize(context_, name, &count, &bytes, status_.get());
  status_.Check();
  if (count <= 0) return {};
  std::vector<char*> starts(count);
  std::vector<size_t> lengths(count);
  std::string storage(bytes, '\0');
  TF_OpKernelConstruction_GetAttrStringList(context_, name, starts.data(), lengths.data(), count,
                                            storage.data(), storage.size(), status_.get());
  status_.Check();
  std::vector<std::string> values;
  for (int i = 0; i < count; ++i) values.emplace_back(starts[i], lengths[i]);
  return values;
}

Context::~Context() {
  if (lock_ != nullptr) FindVariableAccess()->unlock(lock_);
}

Tensor Context::Input(int index) const {
  TF_Tensor* raw = nullptr;
  TF_GetInput(context_, index, &raw, status_.get());
  Tensor tensor(raw);
  status_.Check();
  return tensor;
}

Tensor Context::Output(int index, const std::vector<int64_t>& shape) const {
  const TF_DataType type = TF_ExpectedOutputDataType(context_, index);
  int64_t bytes = static_cast<int64_t>(TF_DataTypeSize(type));
  for (const int64_t dim : shape) {
    Require(dim >= 0 && !__builtin_mul_overflow(bytes, dim, &bytes), "The output is too large.");
  }
  Tensor tensor(TF_AllocateOutput(context_, index, type, shape.data(),
                                  static_cast<int>(shape.size()), bytes, status_.get()));
  status_.Check();
  return tensor;
}

std::vector<Tensor> Context::LockVariables(int count, Access kind) {
  const VariableAccess* const access = FindVariableAccess();
  Require(access != nullptr,
          "The native library cannot reach variables here. `python -m tf_sparse_optim` says why.");
  std::vector<TF_Tensor*> raw(count);
  lock_ = access->lock(context_, count, kind, raw.data(), status_.get());
  std::vector<Tensor> buffers(raw.begin(), raw.end());
  status_.Check();
  for (int i = 0; i < count; ++i) {
    Require(raw[i] != nullptr && (buffers[i].size() == 0 || buffers[i].data<char>() != nullptr),
            "Input ", i, " is not an initialized variable on this device.");
  }
  return buffers;
}

namespace internal {

void Register(const Signature& signature, void* (*create)(TF_OpKernelConstruction*),
              void (*compute)(void*, TF_OpKernelContext*), void (*destroy)(void*)) {
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(signature.name);
  for (const char* input : signature.inputs) TF_OpDefinitionBuilderAddInput(op, input);
  for (const char* output : signature.outputs) TF_OpDefinitionBuilderAddOutput(op, output);
  for (const char* attribute : signature.attributes) TF_OpDefinitionBuilderAddAttr(op, attribute);
  TF_OpDefinitionBuilderSetIsStateful(op, signature.stateful);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  const Status status;
  TF_RegisterOpDefinition(op, status.get());
  if (TF_GetCode(status.get()) == TF_OK) {
    TF_KernelBuilder* kernel = TF_NewKernelBuilder(signature.name, "CPU", create, compute, destroy);
    TF_RegisterKernelBuilder(signature.name, kernel, status.get());
  }
  // This runs while the library loads, where an exception would end the process.
  if (TF_GetCode(status.get()) != TF_OK) {
    std::fprintf(stderr, "Cannot register %s: %s\n", signature.name, TF_Message(status.get()));
  }
}

bool Guarded(const Status& status, const std::function<void()>& body) {
  try {
    body();
    return true;
  } catch (const std::invalid_argument& error) {
    TF_SetStatus(status.get(), TF_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    TF_SetStatus(status.get(), TF_RESOURCE_EXHAUSTED, "Out of memory.");
  } catch (const std::exception& error) {
    TF_SetStatus(status.get(), TF_INTERNAL, error.what());
  }
  return false;
}

}  // namespace internal
}  // namespace tso::binding

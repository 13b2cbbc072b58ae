#include "custom_ops/binding/reader.h"

#include <algorithm>

#include "custom_ops/runtime/parallel.h"

namespace tso::binding {
namespace {

Array Stored(const Tensor& tensor, const Storage& storage, bool per_row) {
  const TF_DataType type = tensor.type();
  const bool narrow = !storage.precise && !per_row && (type == TF_HALF || type == TF_BFLOAT16);
  Require(narrow || type == (storage.precise ? TF_DOUBLE : TF_FLOAT), "'", *storage.name,
          "' or one of its slots has a type that the op does not support.");
  const Encoding encoding = type == TF_HALF ? Encoding::kFloat16 : Encoding::kBfloat16;
  return {tensor.data<void>(), narrow ? encoding : Encoding::kWorking, per_row};
}

}  // namespace

Ids Table::Some(const Tensor& ids) const {
  Require(weights->rank() > 0, "'", *storage.name, "' is a scalar, and has no rows.");
  Require(ids.type() == TF_INT32 || ids.type() == TF_INT64, "Ids must be int32 or int64.");
  return {ids.data<void>(), ids.size(), ids.type() == TF_INT64};
}

std::vector<int64_t> Table::ShapeOfRows(const Tensor* ids) const {
  std::vector<int64_t> shape = weights->shape();
  if (ids && !shape.empty()) {
    const std::vector<int64_t> batch = ids->shape();
    shape.insert(shape.erase(shape.begin()), batch.begin(), batch.end());
  }
  return shape;
}

Job Table::GradientJob(const Tensor& gradient, const Tensor* ids, double decay) const {
  const Selection selection = ids ? Selection(Some(*ids)) : All();
  const std::vector<int64_t> expected = ShapeOfRows(ids);
  if (gradient.shape() != expected) {
    Refuse("The gradient of `", *storage.name, "` must have shape ", ShapeText(expected), ", got ",
           gradient.ShapeText(), ".");
  }
  Require(gradient.type() == (storage.precise ? TF_DOUBLE : TF_FLOAT), "The gradient of '",
          *storage.name, "' must be ", storage.precise ? "float64." : "float32.");
  return {storage, selection, Gradient{gradient.data<void>()}, decay};
}

Reader::Reader(Context& context, int variables, bool sparse)
    : context_(context), variables_(context.LockVariables(variables, sparse)) {}

const Tensor& Reader::Variable() {
  Require(next_ < variables_.size(), "The op was given too few variables.");
  return variables_[next_++];
}

const Tensor& Reader::Input() {
  return inputs_.emplace_back(context_.Input(variables_.size() + inputs_.size()));
}

const double* Reader::Doubles(int64_t count) {
  const Tensor& tensor = Input();
  Require(tensor.type() == TF_DOUBLE && tensor.size() == count, "An input must hold ", count,
          " float64 numbers.");
  return tensor.data<double>();
}

int64_t* Reader::Counters(int64_t count, const std::string& name) {
  const Tensor& tensor = Variable();
  Require(tensor.type() == TF_INT64 && tensor.size() == count, "A counter of '", name,
          "' must hold ", count, " int64 values, got ", tensor.size(), ".");
  return tensor.data<int64_t>();
}

Table Reader::State(const std::string& name, const std::string& slots) {
  const Tensor& weights = Variable();
  Storage storage;
  storage.name = &name;
  storage.rows = weights.rank() > 0 ? weights.dim(0) : 1;
  storage.width = storage.rows > 0 ? weights.size() / storage.rows : 0;
  storage.precise = weights.type() == TF_DOUBLE;
  storage.arrays[0] = Stored(weights, storage, false);
  for (const char kind : slots) {
    const Tensor& slot = Variable();
    const int64_t size = kind == 'r' ? storage.rows : weights.size();
    Require(slot.size() == size, "A slot of '", name, "' must hold ", size, " values, got ",
            slot.size(), ".");
    storage.arrays[storage.array_count++] = Stored(slot, storage, kind == 'r');
  }
  return {storage, &weights};
}

void Reader::Finish() const {
  Require(next_ == variables_.size(), "The op was given too many variables.");
  std::vector<void*> buffers;
  for (const Tensor& variable : variables_) {
    if (variable.size() > 0) buffers.push_back(variable.data<void>());
  }
  std::sort(buffers.begin(), buffers.end());
  Require(std::adjacent_find(buffers.begin(), buffers.end()) == buffers.end(),
          "The op was given one variable twice.");
}

StepReader::StepReader(const Attributes& attributes) {
  step_.rule = &FindRule(attributes.String("rule"));
  step_.skip_nonfinite = attributes.Bool("skip_nonfinite");
  step_.threads = ThreadCount(attributes.Int("threads"));
  const std::vector<std::string> names = attributes.Strings("scalar_names");
  const auto place = [&](const std::string& name) -> size_t {
    const auto found = std::find(names.begin(), names.end(), name);
    Require(found != names.end(), "The rule '", rule().name, "' needs the scalar '", name, "'.");
    return found - names.begin();
  };
  count_ = names.size();
  number_ = place("t");
  decay_ = place("decayed_share");
  for (const std::string& name : rule().parameters) places_.push_back(place(name));
}

StepReader::Values StepReader::Read(Reader& reader) const {
  const double* const scalars = reader.Doubles(count_);
  Values values{step_, scalars[decay_], {}};
  for (const size_t place : places_) values.parameters.push_back(scalars[place]);
  values.step.parameters = values.parameters.data();
  const double number = scalars[number_];
  values.step.number = number >= 0 && number < 0x1p62 ? static_cast<int64_t>(number) : 0;
  return values;
}

}  // namespace tso::binding

// Binds the optimizers' driver to TensorFlow, and vouches for every size that it is given.
#include <algorithm>
#include <string>
#include <vector>

#include "custom_ops/binding/op.h"
#include "custom_ops/optimizers/driver.h"
#include "custom_ops/runtime/parallel.h"

namespace tso::binding {
namespace {

// Reads an op's locked variables in order, and keeps each tensor alive while it is in use.
class Reader {
 public:
  Reader(Context& context, int variables, bool sparse)
      : context_(context), count_(variables), held_(context.LockVariables(variables, sparse)) {
    held_.reserve(context.inputs() + 1);
  }

  const Tensor& Variable() {
    Require(next_ < count_, "The op was given too few variables.");
    const Tensor& variable = held_[next_++];
    if (variable.size() > 0) buffers_.push_back(variable.data<void>());
    return variable;
  }

  // Input `index`, counted from the first that is not a variable.
  const Tensor& Input(int index) { return held_.emplace_back(context_.Input(count_ + index)); }

  const double* Doubles(int index, int64_t count) {
    const Tensor& tensor = Input(index);
    Require(tensor.size() == count, "Input ", index, " must hold ", count, " numbers.");
    return tensor.data<double>();
  }

  int64_t* Integers(int64_t count, const std::string& name) {
    const Tensor& tensor = Variable();
    Require(tensor.type() == TF_INT64 && tensor.size() == count, "A counter of '", name,
            "' must hold ", count, " int64 values, got ", tensor.size(), ".");
    return tensor.data<int64_t>();
  }

  // A variable and its slots, one for each letter of `slots`.
  Table State(const std::string& name, const std::string& slots) {
    weights_ = &Variable();
    Table table;
    table.name = &name;
    table.rows = table.last = weights_->rank() > 0 ? weights_->dim(0) : 1;
    table.width = table.rows > 0 ? weights_->size() / table.rows : 0;
    table.precise = weights_->type() == TF_DOUBLE;
    table.arrays[0] = Stored(*weights_, table, false);
    for (const char kind : slots) {
      const Tensor& slot = Variable();
      const int64_t size = kind == 'r' ? table.rows : weights_->size();
      Require(slot.size() == size, "A slot of '", name, "' must hold ", size, " values, got ",
              slot.size(), ".");
      table.arrays[table.array_count++] = Stored(slot, table, kind == 'r');
    }
    return table;
  }

  // These complete the table that State() returned last.
  void SetIds(Table& table, const Tensor& ids) {
    Require(weights_->rank() > 0, "'", *table.name, "' is a scalar, and has no rows.");
    Require(ids.type() == TF_INT32 || ids.type() == TF_INT64, "Ids must be int32 or int64.");
    table.sparse = true;
    table.ids = {ids.data<void>(), ids.size(), ids.type() == TF_INT64};
    ids_ = &ids;
  }

  void SetLookedUp(Table& table) {
    const Tensor& rows = held_.emplace_back(context_.Output(0, ShapeOfRows(table)));
    Require(rows.type() == weights_->type(), "`dtype` must be that of '", *table.name, "'.");
    table.looked_up = rows.data<void>();
  }

  void SetGradient(Table& table, const Tensor& gradient) {
    const std::vector<int64_t> expected = ShapeOfRows(table);
    if (gradient.shape() != expected) {
      Refuse("The gradient of `", *table.name, "` must have shape ", ShapeText(expected), ", got ",
             gradient.ShapeText(), ".");
    }
    Require(gradient.type() == (table.precise ? TF_DOUBLE : TF_FLOAT), "The gradient of '",
            *table.name, "' must be ", table.precise ? "float64." : "float32.");
    table.gradient = gradient.data<void>();
  }

  void Finish() {
    Require(next_ == count_, "The op was given too many variables.");
    std::sort(buffers_.begin(), buffers_.end());
    Require(std::adjacent_find(buffers_.begin(), buffers_.end()) == buffers_.end(),
            "The op was given one variable twice.");
  }

 private:
  std::vector<int64_t> ShapeOfRows(const Table& table) const {
    std::vector<int64_t> shape = weights_->shape();
    if (table.sparse) {
      const std::vector<int64_t> batch = ids_->shape();
      shape.insert(shape.erase(shape.begin()), batch.begin(), batch.end());
    }
    return shape;
  }

  static Array Stored(const Tensor& tensor, const Table& table, bool per_row) {
    const TF_DataType type = tensor.type();
    const bool narrow = !table.precise && !per_row && (type == TF_HALF || type == TF_BFLOAT16);
    Require(narrow || type == (table.precise ? TF_DOUBLE : TF_FLOAT), "'", *table.name,
            "' or one of its slots has a type that the op does not support.");
    const Storage storage = type == TF_HALF ? Storage::kFloat16 : Storage::kBfloat16;
    return {tensor.data<void>(), narrow ? storage : Storage::kWorking, per_row};
  }

  Context& context_;
  int count_, next_ = 0;
  std::vector<Tensor> held_;  // Never grows past its reserve, so references stay valid.
  std::vector<void*> buffers_;
  const Tensor *weights_ = nullptr, *ids_ = nullptr;
};

Step MakeStep(const Attributes& attributes) {
  Step step;
  step.rule = &FindRule(attributes.String("rule"));
  step.skip_nonfinite = attributes.Bool("skip_nonfinite");
  step.threads = ThreadCount(attributes.Int("threads"));
  return step;
}

// The `scalars` input is the step's number, its weight decay, and then the rule's own.
double ReadScalars(Reader& reader, int index, Step& step) {
  const double* scalars = reader.Doubles(index, 2 + step.rule->scalars);
  step.number = scalars[0] >= 0 && scalars[0] < 0x1p62 ? static_cast<int64_t>(scalars[0]) : 0;
  step.scalars = scalars + 2;
  return scalars[1];
}

// One step on many variables. `state` is each variable, its slots and, if `counted`, its touches.
// `ids` has an entry for each variable, or none if the gradients are dense.
class ApplyOp {
 public:
  explicit ApplyOp(const Attributes& attributes)
      : step_(MakeStep(attributes)),
        variables_(attributes.Int("N")),
        counted_(attributes.Bool("counted")),
        names_(attributes.Strings("names")),
        decays_(attributes.Ints("decays")) {
    Require(decays_.size() == names_.size(), "`names` and `decays` must have one length.");
  }

  void Compute(Context& context) const {
    const int count = static_cast<int>(names_.size());
    const bool sparse = context.inputs() == variables_ + 1 + 2 * count;
    Require(sparse || context.inputs() == variables_ + 1 + count,
            "The op needs a gradient for each variable, and ids for each or for none.");
    Reader reader(context, variables_, sparse);
    Step step = step_;
    const double decay = ReadScalars(reader, 0, step);
    std::vector<Table> tables;
    tables.reserve(count);
    for (int i = 0; i < count; ++i) {
      Table& table = tables.emplace_back(reader.State(names_[i], step.rule->slots));
      if (counted_) table.touches = reader.Integers(table.rows, names_[i]);
      if (sparse) reader.SetIds(table, reader.Input(1 + count + i));
      reader.SetGradient(table, reader.Input(1 + i));
      table.decay = decays_[i] ? decay : 0;
    }
    reader.Finish();
    const Tensor skipped = context.Output(0, {});
    *skipped.data<int64_t>() = Apply(step, tables);
  }

 private:
  Step step_;
  int variables_;
  bool counted_;
  std::vector<std::string> names_;
  std::vector<int64_t> decays_;
};

// Exact mode: brings rows of one table up to date. `state` is the table, its slots, its stamps, its
// history and its clock. Without `ids`, all rows are meant, and the ledger starts anew.
class CatchUpOp {
 public:
  explicit CatchUpOp(const Attributes& attributes)
      : name_(attributes.String("table")),
        variables_(attributes.Int("N")),
        mover_(attributes.Int("mover")),
        scale_(attributes.Int("scale")),
        sparse_(attributes.Int("M") > 0),
        threads_(ThreadCount(attributes.Int("threads"))) {
    Require(slots() <= kMaxSlots && mover_ < slots() && scale_ < slots(), "There is no such slot.");
  }

  void Compute(Context& context) const {
    Reader reader(context, variables_, /*sparse=*/true);
    Ledger ledger;
    Table table = Read(reader, ledger);
    if (sparse_) reader.SetIds(table, reader.Input(3));
    CatchUp(table);
    if (!sparse_) ledger.Rewind(table.rows);
  }

 protected:
  int slots() const { return variables_ - 4; }

  Table Read(Reader& reader, Ledger& ledger) const {
    Table table = reader.State(name_, std::string(slots(), 'e'));
    for (const Array& array : table.arrays) {
      Require(array.storage == Storage::kWorking, "Exact mode needs float32 or float64.");
    }
    ledger.stamps = reader.Integers(table.rows, name_);
    const Tensor& history = reader.Variable();
    ledger.clock = reader.Integers(1, name_);
    reader.Finish();
    const Tensor& nodes = reader.Input(1);
    Require(history.type() == TF_DOUBLE && history.rank() == 2 && history.dim(0) > 1 &&
                (history.dim(0) & (history.dim(0) - 1)) == 0 && nodes.size() > 0 &&
                history.dim(1) == Ledger::kSums + nodes.size(),
            "The history of '", name_, "' has the wrong type or shape.");
    ledger.history = history.data<double>();
    ledger.length = history.dim(0);
    ledger.nodes = nodes.data<double>();
    ledger.node_count = nodes.size();
    ledger.mover = static_cast<int>(mover_);
    ledger.scale = static_cast<int>(scale_);
    ledger.epsilon = *reader.Doubles(2, 1);
    ledger.slot_count = slots();
    ledger.SetRates(reader.Doubles(0, slots()));
    table.ledger = &ledger;
    return table;
  }

  void CatchUp(const Table& table) const {
    Step step;
    step.threads = threads_;
    Apply(step, {table});
  }

  std::string name_;
  int variables_;
  int64_t mover_, scale_;
  bool sparse_;
  int threads_;
};

// Exact mode: catches up the rows of `ids`, and returns each while it is in the cache.
class LookUpOp : CatchUpOp {
 public:
  explicit LookUpOp(const Attributes& attributes) : CatchUpOp(attributes) {}

  void Compute(Context& context) const {
    Reader reader(context, variables_, /*sparse=*/true);
    Ledger ledger;
    Table table = Read(reader, ledger);
    reader.SetIds(table, reader.Input(3));
    reader.SetLookedUp(table);
    CatchUp(table);
  }
};

// Exact mode: a whole step on one table, under one lock. It also visits the rows whose turn it is,
// so that none is older than the history.
class ApplyExactOp : CatchUpOp {
 public:
  explicit ApplyExactOp(const Attributes& attributes)
      : CatchUpOp(attributes), step_(MakeStep(attributes)) {
    Require(step_.rule->slots == std::string(slots(), 'e'), "The slots do not fit the rule.");
  }

  void Compute(Context& context) const {
    Reader reader(context, variables_, /*sparse=*/true);
    Ledger ledger;
    Step step = step_;
    Table table = Read(reader, ledger), turn = table;
    const Tensor& terms = reader.Input(3);
    const int64_t window = terms.size() / ledger.node_count, period = ledger.length - 1;
    Require(window <= period, "The history is shorter than the window.");
    const double drive = *reader.Doubles(4, 1);
    table.decay = ReadScalars(reader, 5, step);
    if (sparse_) reader.SetIds(table, reader.Input(7));
    reader.SetGradient(table, reader.Input(6));
    const Tensor skipped = context.Output(0, {});
    *skipped.data<int64_t>() = Apply(step, {table});

    ledger.Advance(terms.data<double>(), window, drive, table.decay);
    const int64_t share = (turn.rows + period - 1) / period;
    const int64_t phase = static_cast<int64_t>(static_cast<uint64_t>(*ledger.clock) % period);
    turn.first = std::min(phase * share, turn.rows);
    turn.last = std::min(turn.first + share, turn.rows);
    CatchUp(turn);
  }

 private:
  Step step_;
};

const Registration<ApplyOp> kApply({
    "TsoApply",
    {"state: N * resource", "scalars: double", "gradients: G", "ids: I"},
    {"skipped: int64"},
    {"N: int >= 1", "G: list({float, double})", "I: list({int32, int64}) >= 0", "rule: string",
     "names: list(string)", "decays: list(int)", "counted: bool",
     "skip_nonfinite: bool", "threads: int"},
    /*stateful=*/true,
});

const Registration<CatchUpOp> kCatchUp({
    "TsoCatchUp",
    {"state: N * resource", "rates: double", "nodes: double", "epsilon: double", "ids: M * int64"},
    {},
    {"N: int >= 4", "M: int >= 0", "table: string", "mover: int >= -1", "scale: int >= -1",
     "threads: int"},
    /*stateful=*/true,
});

const Registration<LookUpOp> kLookUp({
    "TsoLookUp",
    {"state: N * resource", "rates: double", "nodes: double", "epsilon: double", "ids: M * int64"},
    {"rows: dtype"},
    {"N: int >= 4", "M: int >= 1", "dtype: {float, double}", "table: string", "mover: int >= -1",
     "scale: int >= -1", "threads: int"},
    /*stateful=*/true,
});

const Registration<ApplyExactOp> kApplyExact({
    "TsoApplyExact",
    {"state: N * resource", "rates: double", "nodes: double", "epsilon: double", "terms: double",
     "drive: double", "scalars: double", "gradient: G", "ids: M * int64"},
    {"skipped: int64"},
    {"N: int >= 4", "M: int >= 0", "G: {float, double}", "table: string", "mover: int >= -1",
     "scale: int >= -1", "rule: string", "skip_nonfinite: bool", "threads: int"},
    /*stateful=*/true,
});

}  // namespace
}  // namespace tso::binding

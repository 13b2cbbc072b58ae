// Exact mode's ops. Their `state` is a table, its slots, and the five variables of its ledger.
#include <algorithm>

#include "custom_ops/binding/reader.h"
#include "custom_ops/runtime/parallel.h"

namespace tso::binding {
namespace {

class ExactOp {
 protected:
  explicit ExactOp(const Attributes& attributes)
      : name_(attributes.String("table")),
        variables_(attributes.Int("N")),
        mover_(attributes.Int("mover")),
        scale_(attributes.Int("scale")),
        sparse_(attributes.Int("M") > 0) {
    Require(slots() <= kMaxSlots && mover_ < slots() && scale_ < slots(), "There is no such slot.");
    no_rule_.threads = ThreadCount(attributes.Int("threads"));
  }

  int slots() const { return variables_ - 6; }

  Table Read(Reader& reader, Ledger& ledger) const {
    Table table = reader.State(name_, std::string(slots(), 'e'));
    for (const Array& array : table.storage.arrays) {
      Require(array.encoding == Encoding::kWorking, "Exact mode needs float32 or float64.");
    }
    ledger.stamps = reader.Counters(table.storage.rows, name_);
    ledger.clock = reader.Counters(1, name_);
    const Tensor &history = reader.Variable(), &rates = reader.Variable();
    const Tensor& terms = reader.Variable();
    reader.Finish();
    const auto is_matrix = [](const Tensor& t) { return t.type() == TF_DOUBLE && t.rank() == 2; };
    Require(is_matrix(history) && is_matrix(terms) && history.dim(0) > 1 &&
                (history.dim(0) & (history.dim(0) - 1)) == 0 && terms.size() > 0 &&
                terms.dim(0) <= history.dim(0) && history.dim(1) == Ledger::kSums + terms.dim(1) &&
                rates.type() == TF_DOUBLE && rates.size() == 1 + slots(),
            "The ledger of '", name_, "' has the wrong type or shape.");
    ledger.history = history.data<double>();
    ledger.length = history.dim(0);
    ledger.nodes = terms.data<double>();
    ledger.node_count = terms.dim(1);
    ledger.terms = ledger.nodes + ledger.node_count;
    ledger.window = terms.dim(0) - 1;
    ledger.mover = static_cast<int>(mover_);
    ledger.scale = static_cast<int>(scale_);
    ledger.epsilon = *rates.data<double>();
    ledger.slot_count = slots();
    ledger.SetRates(rates.data<double>() + 1);
    table.storage.ledger = &ledger;
    return table;
  }

  std::string name_;
  int variables_;
  int64_t mover_, scale_;
  bool sparse_;
  Step no_rule_;
};

// Brings rows up to date. Without `ids`, all rows are meant, and the ledger starts anew.
struct CatchUpOp : ExactOp {
  explicit CatchUpOp(const Attributes& attributes) : ExactOp(attributes) {}

  void Compute(Context& context) const {
    Reader reader(context, variables_, /*sparse=*/true);
    Ledger ledger;
    const Table table = Read(reader, ledger);
    const Selection rows = sparse_ ? Selection(table.Some(reader.Input())) : table.All();
    Apply(no_rule_, {{table.storage, rows, CatchUp{}}});
    if (!sparse_) ledger.Rewind(table.storage.rows);
  }
};

// Catches up the rows of `ids`, and returns each while it is in the cache.
struct LookUpOp : ExactOp {
  explicit LookUpOp(const Attributes& attributes) : ExactOp(attributes) {}

  void Compute(Context& context) const {
    Reader reader(context, variables_, /*sparse=*/true);
    Ledger ledger;
    const Table table = Read(reader, ledger);
    const Tensor& ids = reader.Input();
    const Tensor rows = context.Output(0, table.ShapeOfRows(&ids));
    Require(rows.type() == table.weights->type(), "`dtype` must be that of '", name_, "'.");
    Apply(no_rule_, {{table.storage, table.Some(ids), LookUp{rows.data<void>()}}});
  }
};

// A whole step, under one lock. It also visits the rows whose turn it is, so that none is older
// than the history.
struct ApplyExactOp : ExactOp {
  explicit ApplyExactOp(const Attributes& attributes) : ExactOp(attributes), step_(attributes) {
    Require(step_.rule().slots == std::string(slots(), 'e'), "The slots do not fit the rule.");
  }

  void Compute(Context& context) const {
    Reader reader(context, variables_, /*sparse=*/true);
    Ledger ledger;
    const Table table = Read(reader, ledger);
    const double drive = *reader.Doubles(1);
    const StepReader::Values values = step_.Read(reader);
    const Tensor& gradient = reader.Input();
    const Job job = table.GradientJob(gradient, sparse_ ? &reader.Input() : nullptr, values.decay);
    const Tensor skipped = context.Output(0, {});
    *skipped.data<int64_t>() = Apply(values.step, {job});

    ledger.Advance(drive, values.decay);
    const int64_t rows = table.storage.rows, period = ledger.length - 1;
    const int64_t share = (rows + period - 1) / period;
    const int64_t phase = static_cast<int64_t>(static_cast<uint64_t>(*ledger.clock) % period);
    const Range turn{std::min(phase * share, rows), std::min((phase + 1) * share, rows)};
    Apply(no_rule_, {{table.storage, turn, CatchUp{}}});
  }

  StepReader step_;
};

const Registration<CatchUpOp> kCatchUp({
    "TsoCatchUp",
    {"state: N * resource", "ids: M * int64"},
    {},
    {"N: int >= 6", "M: int >= 0", "table: string", "mover: int >= -1", "scale: int >= -1",
     "threads: int"},
    /*stateful=*/true,
});

const Registration<LookUpOp> kLookUp({
    "TsoLookUp",
    {"state: N * resource", "ids: M * int64"},
    {"rows: dtype"},
    {"N: int >= 6", "M: int >= 1", "dtype: {float, double}", "table: string", "mover: int >= -1",
     "scale: int >= -1", "threads: int"},
    /*stateful=*/true,
});

const Registration<ApplyExactOp> kApplyExact({
    "TsoApplyExact",
    {"state: N * resource", "drive: double", "scalars: double", "gradient: G", "ids: M * int64"},
    {"skipped: int64"},
    {"N: int >= 6", "M: int >= 0", "G: {float, double}", "table: string", "mover: int >= -1",
     "scale: int >= -1", "rule: string", "scalar_names: list(string)", "skip_nonfinite: bool",
     "threads: int"},
    /*stateful=*/true,
});

}  // namespace
}  // namespace tso::binding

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
    no_rule_.threads = ThreadCount(attributes.Int("threads"));
  }

  int slots() const { return variables_ - 6; }

  Table Read(Reader& reader, Ledger& ledger) const {
    const Table table = reader.ExactState(name_, slots(), mover_, scale_, ledger);
    reader.Finish();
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
    Reader reader(context, variables_, Access::kSparse);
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
    Reader reader(context, variables_, Access::kSparse);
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
  explicit ApplyExactOp(const Attributes& attributes)
      : ExactOp(attributes), step_(attributes), pooling_(attributes.Int("pooling")) {
    Require(step_.rule().slots == std::string(slots(), 'e'), "The slots do not fit the rule.");
  }

  void Compute(Context& context) const {
    Reader reader(context, variables_, Access::kSparse);
    Ledger ledger;
    const Table table = Read(reader, ledger);
    const double drive = *reader.Doubles(1);
    const StepReader::Values values = step_.Read(reader);
    const Tensor& gradient = reader.Input();
    const Tensor* const ids = sparse_ ? &reader.Input() : nullptr;
    const auto pooled = [&] {
      const auto more = reader.Inputs(2);
      return table.InBags(*ids, *more[0], *more[1], pooling_ == kPooledSkippingZero, name_);
    };
    const Job job = pooling_ && ids ? table.PooledJob(gradient, pooled(), values.decay)
                                    : table.GradientJob(gradient, ids, values.decay);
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
  int64_t pooling_;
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
    {"state: N * resource", "drive: double", "scalars: double", "gradient: G", "ids: M * int64",
     "splits: P * int64", "weights: W"},
    {"skipped: int64"},
    {"N: int >= 6", "M: int >= 0", "G: {float, double}", "P: int >= 0",
     "W: list({float, double}) >= 0", "pooling: int", "table: string", "mover: int >= -1",
     "scale: int >= -1", "rule: string", "scalar_names: list(string)", "skip_nonfinite: bool",
     "threads: int"},
    /*stateful=*/true,
});

}  // namespace
}  // namespace tso::binding

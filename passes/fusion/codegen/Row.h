// The code of one row of a nest. A target decides who visits which columns, and this says what
// happens there.
//
// A row takes one sweep for each reduction that waits for another, and a last one for its stores.
// What is the same in all columns is computed once, as a scalar, between the sweeps.

#pragma once

#include "passes/fusion/codegen/Nests.h"
#include "passes/fusion/codegen/Writer.h"

#include "llvm/ADT/DenseMap.h"

namespace hp::fusion {

/// `count` columns from `first` on, computed in `lanes` lanes. No other column is read or written.
struct Columns {
  mlir::Value first;
  int64_t count, lanes;
};

/// What a kernel's rows may use of memory.
struct RowMemory {
  llvm::ArrayRef<mlir::Type> elements;
  mlir::ValueRange pointers;
  /// The bytes that the address of an access's first column is known to be a multiple of. By
  /// default, those of an element.
  llvm::function_ref<int64_t(const Node &)> alignmentOf = nullptr;
  /// Room for a row of float32 and its unused lanes, or null. A costly value is kept there for
  /// later sweeps. By default it is computed again.
  llvm::function_ref<mlir::Value()> allocateRow = nullptr;
};

/// The size of an element in memory.
int64_t bytesInMemory(mlir::Type element);

class Row {
public:
  /// Loads all that is the same in every column of the row.
  Row(Writer &writer, const Nest &nest, const RowMemory &memory, mlir::Value number);

  bool hasReductionsLeft() const { return !reductions.empty(); }
  /// For each reduction of the present sweep, its partial result before any column.
  Writer::Values startSweep(int64_t lanes);
  Writer::Values accumulate(const Columns &columns, mlir::ValueRange partials);
  /// Ends the sweep. `share` makes a row's total of one caller's, with the function that it gets.
  using Combine = llvm::function_ref<mlir::Value(mlir::Value, mlir::Value)>;
  void finishSweep(mlir::ValueRange partials,
                   llvm::function_ref<mlir::Value(mlir::Value, Combine)> share = nullptr);

  /// The last sweep.
  void storeColumns(const Columns &columns);
  /// Writes the results that have one element for each row. It comes last.
  void storeScalars();

private:
  using Computed = llvm::DenseMap<unsigned, mlir::Value>;

  void computeScalars();
  mlir::Value compute(unsigned id, const Columns &columns, Computed &computed);
  mlir::Value apply(unsigned id, const Columns &columns, Computed &computed);
  mlir::Value positionOf(unsigned id, mlir::Value column);
  mlir::Value load(unsigned id, const Columns &columns);
  void store(unsigned id, const Columns &columns, mlir::Value value);
  mlir::Value neutralOf(unsigned id, int64_t lanes);
  mlir::Value combine(unsigned id, mlir::Value left, mlir::Value right);

  Writer &writer;
  const Nest &nest;
  RowMemory memory;
  /// For each node: whether it differs between columns, and how many sweeps must come before it.
  std::vector<bool> varies;
  std::vector<unsigned> depths;
  /// For each node, where it has one: its position in column 0, and its value in all columns.
  Writer::Values starts, scalars;
  unsigned sweep = 0;
  llvm::SmallVector<unsigned> reductions;
  /// The memory of values that earlier sweeps have kept, and of those that this one keeps.
  Computed kept, keeping;
  bool isSweepsFirstCode = true;
};

} // namespace hp::fusion

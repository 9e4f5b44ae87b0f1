// Fits the contents of a file to a plan's inputs.

#pragma once

#include "runtime/data/Column.h"
#include "runtime/data/TokenOptions.h"

#include <set>

namespace hp {

/// Consecutive samples of a data set.
struct DataPart {
  /// By the names of the inputs.
  std::map<std::string, Column> columns;
  int64_t samples = 0;
};

/// Its functions throw hp::Error, naming the file, for contents that do not fit.
class DataFitter {
public:
  /// `plan` must outlive it.
  DataFitter(const plan::PlanT &plan, TokenOptions options);

  /// From a tensor for each input. `origin` is for messages.
  DataPart fitTensors(StoredTensors tensors, const std::string &origin);
  /// From a stream of tokens, or from rows of them. It may have no samples.
  DataPart fitTokens(const StoredTensor &tokens);

  /// Whether an input has this name, and takes something other than a language model's tokens.
  bool namesColumn(const std::string &name) const;
  int64_t batchSamples() const { return batchSize; }
  /// Of the input that takes tokens; 0 if it is not known.
  int64_t vocabulary() const;
  /// What the user should know about the parts so far.
  std::vector<std::string> notes() const;

private:
  Column columnFor(const plan::InputT &input, StoredTensor stored) const;
  int64_t countSamples(const DataPart &part, const std::string &origin) const;
  const plan::InputT &tokenInput(const std::string &path) const;
  LabelKind kindOf(const plan::InputT &labels, const std::string &path) const;

  /// Those that come from the data.
  std::vector<const plan::InputT *> inputs;
  TokenOptions options;
  int64_t batchSize = 0;
  std::set<std::string> unused, tooShort, remarks;
};

/// Whether the runtime makes the input's values itself, for an evaluation.
inline bool isTally(const plan::InputT &input) {
  return input.role == plan::Role::BatchWeight || input.role == plan::Role::BatchShare;
}

} // namespace hp

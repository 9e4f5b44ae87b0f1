// The exception for refusals and failures that the user is meant to read.

#pragma once

#include <stdexcept>

namespace hp {

/// Its message is complete: the cause, the numbers and the remedy. Tools print it and exit with 1.
class Error : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

} // namespace hp
